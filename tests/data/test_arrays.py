import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images

IMAGES = random_images(5, (3, 6, 8))
GREY = IMAGES[:, :1]
LAST = IMAGES.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (IMAGES / 255, IMAGES),
        (IMAGES / 255 - 3e-8, IMAGES),
        ((IMAGES / 255).half(), IMAGES),
        ((IMAGES / 255).requires_grad_(), IMAGES),
        (LAST, IMAGES),
        (LAST / 255, IMAGES),
        (LAST[::-1], IMAGES.flip(0)),
        (LAST.astype(">u2") * np.uint16(257), IMAGES),
        (LAST[0], IMAGES[:1]),
        (IMAGES // 255, IMAGES // 255),
        (GREY[:, 0], GREY),
        (GREY[0], GREY[:1]),
        (GREY[0, 0], GREY[:1]),
        (LAST[..., :1], GREY),
        (list(IMAGES), IMAGES),
        ([Image.fromarray(image) for image in LAST], IMAGES),
    ],
)
def test_every_form_gives_the_same_pixels(given, expected):
    assert torch.equal(ea.load_images(given)[0], expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (IMAGES / 60 - 2.1, "normalis"),
        (IMAGES.float(), "divide by 255"),
        (IMAGES * torch.nan, "NaN"),
        (IMAGES.long(), "no fixed scale"),
        (torch.zeros(4, 3, 8, 3), r"\(4, 3, 8, 3\) is ambiguous"),
        (torch.zeros(3, 8, 8), "ambiguous"),
        (torch.zeros(4, 5, 8, 8), "1 or 3 channels"),
        (torch.zeros(0, 3, 8, 8), "no grey or colour images"),
        ([IMAGES[0], IMAGES[1, :, :5]], "Image 1 is 3x5x8"),
        ([], "no images"),
        (None, "NoneType"),
    ],
)
def test_bad_images_are_refused_before_any_query(given, message):
    model = Linear((3, 6, 8))
    with pytest.raises(ea.InputError, match=message):
        ea.attack(model, given)
    assert model.received == 0


def test_the_labels_or_the_model_settle_a_doubtful_shape():
    assert ea.load_images(IMAGES[0], labels=2)[0].shape == (1, 3, 6, 8)
    assert ea.load_images(IMAGES[0], labels=[0, 1, 2])[0].shape == (3, 1, 6, 8)
    model = ea.load_model(Linear(), shape=(3, 6, 8))
    assert torch.equal(ea.load_images(IMAGES[0], model)[0], IMAGES[:1])


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0, 2, 2, 1],
        np.array([[1.0], [0], [2], [2], [1]]),
        np.eye(3)[[1, 0, 2, 2, 1]],
        list("bACcb"),
    ],
)
def test_forms_of_labels(labels):
    model = ea.load_model(Linear(), class_names=["a", "b", "c"])
    assert ea.load_images(IMAGES, model, labels=labels)[1].tolist() == [1, 0, 2, 2, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1], "5 images, but 2 labels"), ([0.5] * 5, "0.5"), ([-1] * 5, "-1"), ([4] * 5, "0 to 3")],
)
def test_bad_labels(labels, message):
    model = Linear((3, 6, 8))
    with pytest.raises(ea.InputError, match=message):
        ea.attack(model, IMAGES, labels)
    assert model.received <= 1


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [LAST, np.asfortranarray(LAST), IMAGES.numpy() / 255])
def test_archives(tmp_path, save, stored):
    save(tmp_path / "set.npz", images=stored, labels=np.arange(5) % 4)
    result = ea.attack(Linear((3, 6, 8)), tmp_path / "set.npz", budget=1, unit_size=2)
    assert torch.equal(result.adversarial, IMAGES) and result.labels.tolist() == [0, 1, 2, 3, 0]


def test_bad_archives(tmp_path):
    np.savez(tmp_path / "odd.npz", images=LAST, truth=np.arange(5))
    np.savez(tmp_path / "pickled.npz", images=np.array([{}]))
    (tmp_path / "torn.npz").write_bytes((tmp_path / "odd.npz").read_bytes()[:300])
    for name, message in (("odd", "images, truth"), ("pickled", "pickled"), ("torn", "archive")):
        with pytest.raises(ea.InputError, match=message):
            ea.load_images(tmp_path / f"{name}.npz")


def test_a_dataset_is_read_a_unit_at_a_time():
    model, queries_at_read = Linear((3, 6, 8)), {}

    class Lazy(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            queries_at_read[index] = model.received
            return IMAGES[index] / 255, torch.tensor(index % 4)

    result = ea.attack(model, Lazy(), budget=1, unit_size=2)
    assert queries_at_read == {0: 0, 1: 0, 2: 2, 3: 2, 4: 4}
    assert result.labels.tolist() == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("shape", [(10**8, 28, 28), (10**7, 3, 999, 999), (1, 3, 10**5, 10**5)])
def test_an_archive_past_the_limits_is_refused_unread(tmp_path, shape):
    with (
        zipfile.ZipFile(tmp_path / "big.npz", "w") as archive,
        archive.open("images.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": shape}
        )
    with pytest.raises(ea.InputError, match="limit|unpacks to"):
        ea.load_images(tmp_path / "big.npz")


@pytest.mark.parametrize(
    ("shape", "layout"), [((1, 8, 8), None), ((3, 8, 8), "flat-nchw"), ((3, 8, 8), "flat-nhwc")]
)
def test_a_table_of_flat_rows_is_so_many_images(shape, layout):
    images = torch.randint(256, (5, *shape), dtype=torch.uint8)
    rows = (images.permute(0, 2, 3, 1) if layout == "flat-nhwc" else images).flatten(1).numpy()
    model = ea.load_model(torch.nn.Identity(), shape=shape, layout=layout)
    for given in (rows, rows / 255, pd.DataFrame(rows), list(rows)):
        assert torch.equal(ea.load_images(given, model)[0], images)


@pytest.mark.parametrize(
    ("sizes", "shape", "labels"),
    [
        ((5, 64), None, None),
        ((5, 60), None, range(5)),
        ((5, 192), "3x8x8", None),
        ((5, 784), "1x8x8", None),
    ],
)
def test_flat_rows_of_no_known_shape_are_not_taken_for_one_picture(sizes, shape, labels):
    model = ea.load_model(torch.nn.Identity(), shape=shape)
    with pytest.raises(ea.InputError, match="flat rows"):
        ea.load_images(np.zeros(sizes, np.uint8), model, labels=labels)


def test_twelve_bits_in_a_16_bit_array_are_not_read_as_black():
    with pytest.raises(ea.InputError, match="reach only 4,095"):
        ea.load_images(np.full((2, 1, 8, 8), 4095, np.uint16))
