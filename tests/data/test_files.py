import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.testing.toys import Linear, convolutional, random_images

RGB = random_images(1)[0].permute(1, 2, 0).numpy()


def write(folder, *names, level=None):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number if level is None else level,) * 3).save(
            folder / name, "PNG"
        )


def read_back(picture, path, **options):
    picture.save(path, **options)
    return ea.load_images(path)[0][0].permute(1, 2, 0).squeeze(2).numpy()


def test_sixteen_bits_are_scaled(tmp_path):
    deep = Image.fromarray(RGB[:, :, 0].astype(np.uint16) * 257)
    assert (read_back(deep, tmp_path / "a.png") == RGB[:, :, 0]).all()


def test_palettes_and_single_bits(tmp_path):
    palette, bits = Image.fromarray(RGB).quantize(16), RGB[:, :, 0] > 127
    assert (read_back(palette, tmp_path / "a.png") == np.array(palette.convert("RGB"))).all()
    assert (read_back(Image.fromarray(bits), tmp_path / "b.png") == bits * 255).all()


def test_transparency_shows_white(tmp_path):
    assert (read_back(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), tmp_path / "a.png") == 255).all()
    assert (read_back(Image.new("LA", (4, 4), (0, 128)), tmp_path / "b.png") == 127).all()
    assert (read_back(Image.new("P", (4, 4)), tmp_path / "c.png", transparency=0) == 255).all()


def test_cmyk_and_rotated_jpegs(tmp_path):
    red = read_back(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), tmp_path / "a.jpg")
    assert np.abs(red - np.array([255, 0, 0])).max() <= 2
    sideways, exif = Image.new("L", (32, 16)), Image.Exif()
    sideways.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6
    upright = read_back(sideways, tmp_path / "b.jpg", exif=exif)
    assert upright.shape == (32, 16) and upright[:12].min() > 250 and upright[20:].max() < 5


def test_mixed_sizes_are_brought_to_the_model_and_the_right_size_is_left_alone(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    Image.new("L", (40, 21), 77).save(tmp_path / "b.png")
    with pytest.raises(ea.InputError, match="21x40 \\(b.png\\).*--shape"):
        ea.load_images(tmp_path)
    images, _ = ea.load_images(tmp_path, ea.load_model(Linear(), shape="3x8x8"))
    assert torch.equal(images[0], random_images(1)[0]) and (images[1] == 77).all()


def test_channels_follow_the_first_convolution_where_nothing_is_lost(tmp_path):
    write(tmp_path, "grey-saved-as-colour.png")
    assert ea.load_images(tmp_path, convolutional(channels=1))[0].shape == (1, 1, 8, 8)
    Image.new("L", (8, 8)).save(tmp_path / "grey-saved-as-colour.png")
    assert ea.load_images(tmp_path, convolutional(channels=3))[0].shape == (1, 3, 8, 8)


def test_odd_names_are_read_and_clutter_is_not(tmp_path):
    write(tmp_path, "2.JPG", "10.png", "été à 2.png", "._2.JPG", "__MACOSX/x.png", ".git/y.png")
    (tmp_path / ".DS_Store").write_text("x")
    (tmp_path / "Thumbs.db").write_text("x")
    images, labels = ea.load_images(tmp_path)
    assert images[:, 0, 0, 0].tolist() == [0, 1, 2] and labels is None


def test_a_truncated_file_is_named_before_any_query(tmp_path):
    write(tmp_path, "a.png", "b.png")
    Image.fromarray(RGB).resize((64, 64)).save(tmp_path / "z.jpg")
    (tmp_path / "z.jpg").write_bytes((tmp_path / "z.jpg").read_bytes()[:-300])
    model = Linear()
    with pytest.raises(ea.InputError, match="z.jpg"):
        ea.attack(ea.load_model(model, shape=(3, 8, 8)), tmp_path, unit_size=1)
    assert model.received == 0


def test_class_folders_are_mapped_by_name(tmp_path):
    write(tmp_path / "numbers", "0/a.png", "1/a.png", "10/a.png", "2/a.png")
    assert ea.load_images(tmp_path / "numbers")[1].tolist() == [0, 1, 2, 10]
    write(tmp_path / "names", "Truck/a.png", "cat/deeper/a.png")
    assert ea.load_images(tmp_path / "names", "demo:cifar10")[1].tolist() == [3, 9]
    with pytest.raises(ea.InputError, match="no class names"):
        ea.load_images(tmp_path / "names")
    write(tmp_path / "names", "dogs/a.png")
    with pytest.raises(ea.InputError, match="no class 'dogs'. Closest: dog"):
        ea.load_images(tmp_path / "names", "demo:cifar10")
    assert ea.load_images(tmp_path / "names", labels="predicted")[1] is None


def test_classes_whose_names_are_numbers(tmp_path):
    write(tmp_path, "1/a.png", "2/a.png")
    model = ea.load_model(Linear(), class_names=["1", "10", "2"])
    assert ea.load_images(tmp_path, model)[1].tolist() == [0, 2]


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\nb c.png,3\na.png,8\n",
        "\ufeffFile Name;Label\r\n;\r\nA.PNG;8\r\n\r\nb c.png;3\r\n;\r\n",
        "Image labels\nMy set, spring,,\n\nlabel,notes,filename\n8,x,a.png\n3,,b c.png",
        "sep=;\nfilename;label\na.png;8,0\nb c.png;3,0\n",
        '"a.png", "ship"\n"b c.png", "Cat"\n',
        'a.png 8.000000e+00\n"b c.png" 3.000000e+00\n',
        "id\tclass\na\t8.0\nb c\t3.0\n",
        ",path,label\n0,C:\\photos\\a.png,8\n1,./b c.png,3\n",
    ],
)
def test_labels_files_as_people_save_them(tmp_path, text):
    write(tmp_path, "a.png", "b c.png")
    (tmp_path / "Labels.CSV").write_bytes(text.encode())
    assert ea.load_images(tmp_path, "demo:cifar10")[1].tolist() == [8, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"filename,label\na.png,1\n", "no label for b.png"),
        (b"filename,label\na.png,1\nb.png,\n", "line 3: 'b.png' has no label"),
        (b"filename,label\na.png,1\nb.png,2\nc.png,3\n", "'c.png' \\(line 4\\)"),
        (b"c.png,3\na.png,1\nb.png,2\n", "line 1"),
        (b"filename,label\na.png,1\nb.png,2\na.png,3\n", "two labels"),
        (b"filename,label\na.png,1.5\nb.png,2\n", "'1.5' is not a class number"),
        (b"filename,width,height\na.png,8,8\nb.png,8,8\n", "`filename` and `label`"),
        ("filename,label\na.png,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_labels_files(tmp_path, content, message):
    write(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(ea.InputError, match=message):
        ea.load_images(tmp_path)


def test_a_labels_file_in_place_of_the_folder_selects_images(tmp_path):
    write(tmp_path, "a.png", "x/b.png", "x/c.png")
    (tmp_path / "some.csv").write_text("filename,label\nx/c.png,1\na.png,2\n")
    images, labels = ea.load_images(tmp_path / "some.csv")
    assert images[:, 0, 0, 0].tolist() == [2, 0] and labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("filename,fold\na.png,0\nb.png,1", [3, 5]),
        ("filename,ground_truth,target\na.png,3,7\nb.png,5,8", [3, 5]),
        ("filename,x,y,species\na.png,4,7,cat\nb.png,2,8,dog", [3, 5]),
        ("filename,label\na.png,3\nb.png,6", "meta.csv and the subfolders"),
    ],
)
def test_a_stray_table_beside_class_folders(tmp_path, text, expected):
    write(tmp_path, "cat/a.png", "dog/b.png")
    (tmp_path / "meta.csv").write_text(text)
    assert_labels(tmp_path, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("filename,target,ground_truth\na.png,7,3\nb.png,8,5", [3, 5]),
        ("filename,x,y,breed\na.png,4,7,cat\nb.png,2,8,dog", [3, 5]),
        ("filename,class_id,class_name\na.png,3,cat\nb.png,5,dog", [3, 5]),
        ("filename,target,fold\na.png,3,0\nb.png,5,1", [3, 5]),
        ("filename,fold\na.png,0\nb.png,1", "Its others are fold"),
        ("filename,x,y\na.png,4,7\nb.png,2,8", "Its others are x, y"),
        ("filename,label,ground_truth\na.png,7,3\nb.png,8,5", "labels: label, ground_truth"),
        ("filename,target,animal\na.png,7,cat\nb.png,8,dog", "labels: target, animal"),
    ],
)
def test_the_column_of_labels_is_the_right_one_or_is_asked_for(tmp_path, text, expected):
    write(tmp_path, "a.png", "b.png")
    (tmp_path / "meta.csv").write_text(text)
    assert_labels(tmp_path, expected)


def assert_labels(folder, expected):
    if isinstance(expected, str):
        with pytest.raises(ea.InputError, match=expected):
            ea.load_images(folder, "demo:cifar10")
    else:
        assert ea.load_images(folder, "demo:cifar10")[1].tolist() == expected


def test_one_class_for_a_whole_folder(tmp_path):
    write(tmp_path, "a.png", "b.png")
    assert ea.load_images(tmp_path, "demo:cifar10", labels="cat")[1].tolist() == [3, 3]


def test_rarer_picture_files_are_read_and_others_are_named(tmp_path):
    picture = Image.new("RGB", (8, 8), (200, 100, 50))
    for name in ("a.png", "b.jpe", "c.jp2", "d.tga"):
        picture.save(tmp_path / name)
    for name in ("e.dcm", "IM0001", "notes.md"):
        (tmp_path / name).write_bytes(b"other")
    with pytest.warns(ea.EvoAttackWarning, match=r"2 file.*IM0001, e\.dcm"):
        images, _ = ea.load_images(tmp_path)
    assert len(images) == 4 and (images[:, 0].int() - 200).abs().max() <= 2


@pytest.mark.parametrize(
    ("name", "dtype", "highest"),
    [("12.png", np.uint16, 4095), ("14.tif", np.uint16, 16000), ("32.tif", np.int32, 255)],
)
def test_a_few_bits_in_wide_numbers_are_not_read_as_black(tmp_path, name, dtype, highest):
    Image.fromarray(np.linspace(0, highest, 64).reshape(8, 8).astype(dtype)).save(tmp_path / name)
    with pytest.raises(ea.InputError, match=f"{name}.*reach only {highest:,}"):
        ea.load_images(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat\r\nbig dog\r\n"),
        ("a.txt", "0 cat\n1 big dog\n"),
        ("a.txt", "1: big dog\n0: cat"),
        ("a.csv", 'index,name\n0,cat\n1,"big dog"\n'),
        ("a.csv", "Our classes\nname;index;seen\nbig dog;1.0;yes\n\ncat;0.0;no\n"),
        ("a.csv", '"cat",\n"big dog",\n'),
        ("a.json", '{"big dog": 1, "cat": 0}'),
        ("a.json", '{"1": ["n2", "big dog"], "0": ["n1", "cat"]}'),
    ],
)
def test_class_names_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    assert ea.load_model(abs, class_names=tmp_path / name).class_names == ("cat", "big dog")


@pytest.mark.parametrize("text", ["class\ncat\ndog", "cat\n\ndog", "0 cat\nowl\n1 dog\neel"])
def test_class_names_that_could_be_read_two_ways(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ea.InputError, match="a.txt"):
        ea.load_model(abs, class_names=tmp_path / "a.txt")


def test_classes_that_are_digits_among_others(tmp_path):
    (tmp_path / "a.txt").write_text("blank\n0\n1\nA")
    assert ea.load_model(abs, class_names=tmp_path / "a.txt").class_names == ("blank", *"01A")
