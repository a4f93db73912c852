from evo_attack.cli import main

main()
