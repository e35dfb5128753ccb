import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
DROP_FILE = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
MEASURE_BOXES = """boxes => {
    const image = document.querySelector("#image").getBoundingClientRect();
    return boxes.map(box => box.getBoundingClientRect()).map(box => [
        (box.left - image.left) / image.width, (box.top - image.top) / image.height,
        (box.right - image.left) / image.width, (box.bottom - image.top) / image.height,
    ]);
}"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


def assert_page_shows(page, result):
    expect(page.locator(".box")).to_have_count(len(result.boxes))
    cells = page.locator("#counts td").all_text_contents()
    assert dict(zip(cells[::2], map(int, cells[1::2]), strict=True)) == result.counts
    # The best box is last, so that it is on top.
    captions = page.locator(".box span").all_text_contents()[::-1]
    assert [caption.rpartition(" ")[0] for caption in captions] == result.names
    page.locator("#image").evaluate("image => image.decode()")
    measured = np.reshape(page.locator(".box").evaluate_all(MEASURE_BOXES)[::-1], (-1, 4))
    np.testing.assert_allclose(measured * (result.image_size * 2), result.boxes, atol=1)


def test_page_with_markup_in_names_shows_boxes_counts_and_text(browser, start_server, detector, image_path):
    url, page, requests, errors = str(start_server().base_url), browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(url)
    expect(page.locator("#counts tr")).to_have_count(2)
    page.evaluate(DROP_FILE, ["<b>a</b>.png", list(image_path.read_bytes())])
    assert_page_shows(page, detector.predict(image_path))
    expect(page.locator("#status")).to_have_text("<b>a</b>.png: 6 boxes")
    for threshold in (0, 1):
        page.get_by_role("slider").fill(str(threshold))
        assert_page_shows(page, detector.predict(image_path, threshold))
    assert page.title() == "mmfsod" and page.locator("img, b").count() == 1
    assert errors == []
    assert all(address.removeprefix("blob:").startswith(url) for address in requests)


def test_page_with_token_shows_rotated_tiff_and_then_an_error(
    browser, start_server, detector, image_path, tmp_path
):
    Image.open(image_path).save(tmp_path / "rotated.tif", tiffinfo={0x0112: 6})
    (tmp_path / "notes.png").write_text("not an image")
    page = browser.new_page(http_credentials={"username": "any", "password": "0123456789abcdef"})
    page.goto(str(start_server(token="0123456789abcdef", score_thr=0).base_url))
    page.set_input_files("#file", tmp_path / "rotated.tif")
    result = detector.predict(tmp_path / "rotated.tif", 0)
    assert result.image_size == (96, 128)
    assert_page_shows(page, result)
    page.set_input_files("#file", tmp_path / "notes.png")
    expect(page.locator("#status")).to_contain_text("notes.png: The file cannot be read as an image")
    expect(page.locator("#figure")).to_be_hidden()
