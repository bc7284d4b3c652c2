"""From the released commit's chart and images to these."""

from tests.e2e import user
from tests.operator.tenant import adapter
from tools.vm.images import released_tree


def images():
    """Of every server and gateway pod."""
    return {pod["spec"]["containers"][0]["image"] for pod in user.pods("server") + user.pods("gateway")}


def pins():
    return user.get("infd/base")["status"]["modelRevision"], user.get("lora/small")["status"]["revision"]


def test_an_upgrade_keeps_the_pins_and_fails_no_request(tmp_path, tiny_model, tiny_adapters):
    user.install(released_tree(tmp_path) / "charts/lorakeet", tag="released")
    user.serve("pvc://files/overwritten")
    assert {image.rpartition(":")[2] for image in images()} == {"released"}
    before = pins()
    # The pinned bytes are now only in the old pod, so the new one must be given them by the catalog's pin.
    user.kubectl("exec", "client", "--", "sh", "-c", "cp /files/large/* /files/overwritten/")

    with user.traffic("small", tmp_path / "answers"):
        user.install()
        user.eventually(lambda: all(image.endswith(f":{user.TAG}") for image in images()), "the new images")
        user.until("infd/base", "Progressing", "Complete")

    assert pins() == before
    user.assert_answers_as("small", tiny_model, tiny_adapters["small"])
    user.apply(adapter("large"))
    user.until("lora/large", "Ready", "Served")
    user.assert_answers_as("large", tiny_model, tiny_adapters["large"])
