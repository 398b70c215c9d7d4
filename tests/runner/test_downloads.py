"""Finished downloads and caches stay after a short run, and nothing else that is new."""

import functools
import http.server
import os
import shutil
import textwrap
import threading

import pytest
from shell import fresh


@pytest.fixture
def server(tmp_path_factory):
    """Its address, the folder that it serves, and the paths that were asked for."""
    folder, asked = tmp_path_factory.mktemp("served"), []
    (folder / "data.txt").write_text("text " * 5000)
    shutil.make_archive(folder / "data", "gztar", folder, "data.txt")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", folder, asked
        running.shutdown()


FETCHES = {
    "urllib": ("urlretrieve(URL + '/data.txt', 'data.txt')", ["data.txt"]),
    "archive": (
        "os.mkdir('data'); urlretrieve(URL + '/data.tar.gz', 'data/a.tgz')\n"
        "shutil.unpack_archive('data/a.tgz', 'data'); os.remove('data/a.tgz')",
        ["data", "data/data.txt"],
    ),
    "curl": ("os.system(f'curl -s --noproxy 127.0.0.1 -o data.txt {URL}/data.txt')", ["data.txt"]),
    "half": ("open('data.txt', 'wb').write(urlopen(URL + '/data.txt').read(100))", []),
    "cache": (
        "os.mkdir('cache'); open('cache/tokens', 'w').write('whole')\n"
        "half = open('cache/half', 'w'); half.write('ha')",
        ["cache", "cache/tokens"],
    ),
}


@pytest.mark.parametrize(("fetch", "left"), FETCHES.values(), ids=FETCHES)
def test_what_stays(project, server, fetch, left):
    if "curl" in fetch and not shutil.which("curl"):
        pytest.skip("there is no curl")
    start = "import shutil; from urllib.request import *\n"
    start += "install_opener(build_opener(ProxyHandler({})))"
    end = "open('config.json', 'w').write('{}'); step(); torch.save({}, 'last.pt'); train()"
    result = project.run(f"{start}\nURL = {server[0]!r}\n{fetch}\n{end}")
    assert result.code == 0, result.err
    assert sorted(project.contents()) == left


FINE_TUNE = """\
import hashlib, torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
model.transformer.wte.requires_grad_(False)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (64, 4))]
arguments = TrainingArguments(
    "out", max_steps=14, save_steps=7, per_device_train_batch_size=2, use_cpu=True, report_to=[]
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
print(hashlib.sha256(model.transformer.h[0].mlp.c_fc.weight.detach().numpy()).hexdigest())
"""


@pytest.mark.slow
def test_a_fine_tune_that_was_checked_twice_trains_alike_and_downloads_once(
    project, tmp_path_factory
):
    cache = tmp_path_factory.mktemp("hub")
    hub = {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache / "hub")}
    project.write({"train.py": textwrap.dedent(FINE_TUNE)})

    def weights():
        (file,) = cache.glob("hub/*/snapshots/*/model.safetensors")
        return os.stat(file).st_ino, os.stat(file).st_mtime_ns

    assert project.command("train.py", **hub).code == 0
    downloaded = weights()
    assert project.command("train.py", **hub).code == 0
    assert project.contents() == {}
    checked = fresh("train.py", cwd=project.folder, **hub).out.splitlines()[-1]
    shutil.rmtree(project / "out")
    assert fresh("train.py", cwd=project.folder, **hub).out.splitlines()[-1] == checked
    assert weights() == downloaded
