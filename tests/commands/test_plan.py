def test_the_budgets_that_it_names_really_run(snugfit, tiny_model, colours, tmp_path):
    job = "--model", tiny_model, "--data", colours, "--out", tmp_path / "run", "--restart"
    job += "--max-steps", 3, "--batch-size", 54, "--image-size", 256, "--json"
    plan = snugfit("plan", *job).fields
    assert not (tmp_path / "run").exists()
    smallest, exact, no_writes, ample = (
        plan[f"{name}_budget_bytes"]
        for name in ("smallest", "smallest_exact", "smallest_no_write", "ample")
    )
    assert smallest < exact <= no_writes < ample
    assert plan["peak_bytes"] < no_writes
    for prospect in plan["budgets"]:
        assert prospect["step_seconds"] > 0
        assert prospect["budget_bytes"] < no_writes or not prospect["written_bytes_per_day"]
    assert plan["budgets"][0]["drive_life_days"] > 0

    tiled = snugfit("train", *job, "--memory", smallest, "--max-steps", 2).fields
    assert tiled["peak_bytes"] <= smallest
    assert tiled["tiled_ops"] > 0
    thrifty = snugfit("train", *job, "--memory", no_writes, "--write-limit", 0).fields
    assert thrifty["peak_bytes"] <= no_writes
    assert thrifty["swap_written_bytes"] == thrifty["learning_written_bytes"]
    assert thrifty["exact"]


def test_the_table(snugfit, tiny_model, colours):
    job = "--model", tiny_model, "--data", colours, "--image-size", 32
    lines = snugfit("plan", *job, "--memory", "2GiB").stdout.splitlines()
    assert lines[0].split() == ["optimizer", "adamw"]
    assert lines[1].startswith("auto takes           adamw from ")
    assert lines[2].startswith("smallest budget")
    assert lines[-1].split()[:2] == ["2048", "MiB"]
    assert lines[-1].endswith("--memory")
