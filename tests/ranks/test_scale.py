"""Many ranks, large weights, a rank that dies: the comparison stays small and out of the way."""

import json
import subprocess
import sys
import textwrap

import process_groups
import pytest
import rank_programs
import scripts
from rank_programs import check, run


@pytest.mark.slow
def test_eight_ranks_name_the_one_that_differs():
    report = check(
        """
        model = DDP(Net())
        if rank == 5:
            nn.init.zeros_(model.module.head.bias)  # fault: unsynced-ranks
        train(model, sgd(model))
        """,
        world=8,
    )
    (finding,) = report["findings"]
    assert finding["parameters"] == ["head.bias"]
    assert "on rank 5 is not" in finding["details"][0]


@pytest.mark.slow
def test_each_group_of_eight_ranks_is_compared_by_itself():
    code = """
        torch.manual_seed(rank)
        model = DDP(Net(), process_group=dist.new_subgroups(2)[0])
        train(model, sgd(model))
        """
    assert check(code, world=8)["findings"] == []


def test_what_is_sent_grows_with_the_number_of_parameters_alone(tmp_path):
    code = f"""
        import dataclasses, json, gradproof
        from gradproof.analysis.facts import Analysis
        from gradproof.checks.ranks.export import replica_of
        sizes = []
        for layers, width in (10, 100), (10, 400), (30, 100):
            with gradproof.watch() as watcher:
                model = DDP(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
                optimizer = sgd(model)
                for _ in range(10):
                    update(optimizer, error(model(torch.randn(2, width))))
            sizes.append(len(json.dumps(dataclasses.asdict(replica_of(Analysis(watcher.trace))))))
        json.dump(sizes, open({str(tmp_path)!r} + f"/sizes{{rank}}", "w"))
        """
    run(code, "--keep-going")
    narrow, wide, deep = json.loads((tmp_path / "sizes0").read_text())
    assert wide == pytest.approx(narrow, rel=0.01)
    assert 10 * 20 < (deep - narrow) / 40 < 500  # bytes for each parameter


def test_the_collectives_and_the_weights_are_those_of_a_plain_run(tmp_path):
    code = """
        model = DDP(Net())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            with model.no_sync():
                model.module.loss(batch()).backward()
            out = model(batch())
            pieces = [torch.empty_like(out) for _ in range(world)]
            dist.all_gather(pieces, out)
            update(optimizer, error(out + sum(pieces)))
        calls = dist.group.WORLD._get_sequence_number_for_group()
        with open(f"result{rank}", "a") as file:
            print(calls, [p.tolist() for p in model.parameters()], torch.rand(1), file=file)
        """
    process_groups.write(tmp_path, rank_programs.PRELUDE + textwrap.dedent(code), 2)
    scripts.run_folder(tmp_path, "--keep-going")
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True, timeout=120)
    for rank in (0, 1):
        watched, plain = (tmp_path / f"result{rank}").read_text().splitlines()
        assert watched == plain


def test_a_rank_that_is_killed_holds_nobody_up():
    report, _ = run("""
        model = DDP(Net())
        optimizer = sgd(model)
        train(model, optimizer, 3)
        if rank == 1:
            os.kill(os.getpid(), 9)
        train(model, optimizer)
        """)
    assert (report["status"], report["findings"]) == ("script-failed", [])
