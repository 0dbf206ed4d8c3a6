"""Takes `reproduce` from a paper to a report on real SLURM and LAMMPS, then again under kill -9.

Usage: reproduce.py BINARY [SEED]
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripted import DONE, Json, Place, Turn, call, endpoint, serve

KILLS = 20
PAPER = "A Lennard-Jones crystal at density 0.8442 melts when started at temperature 3.0."
COMMAND = ["reproduce", "Figure 1 of arXiv:2401.01234", "--hpc-profile", "../hpc.json"]
COMMAND += ["--init-git", "--check", "test -s temperature.png"]
PROFILE = {
    "slurm_default_partition": "shared",
    "slurm_defaults": "--nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=1 --time=00:05:00",
    "slurm_resource_policy": "Stay on one node.",
    "setup": ["export OMP_NUM_THREADS=1"],
}
INPUT = """units lj
lattice fcc 0.8442
region box block 0 5 0 5 0 5
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create {start} 87287 loop geom
pair_style {style} 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
fix 2 all print 10 "$(step) $(temp:%.4f)" file {name}.dat screen no
run 250
"""
PLOT = """gnuplot -e "set term png; set output 'temperature.png'; set xlabel 'step'; \
plot 'hot.dat' with lines, 'cold.dat' with lines"
"""


def task(name: str, low: float, high: float) -> Json:
    check = f"tail -n 1 {name}.dat | awk '{{ ok = $2 > {low} && $2 < {high} }} END {{ exit !ok }}'"
    return {"id": name, "title": f"The {name} crystal", "objective": "Run it.", "checks": [check]}


FIGURE = {"id": "figure", "title": "Figure 1", "objective": "Plot.", "plot_requirements": ["T"]}
TASKS = [{**FIGURE, "depends_on": ["hot", "cold"]}, task("hot", 1.4, 1.9), task("cold", 0.02, 0.1)]


def write_input(name: str, start: float, style: str) -> Json:
    text = INPUT.format(name=name, start=start, style=style)
    return call("write_file", path=f"in.{name}", content=text)


def record(name: str) -> Turn:
    line = f"- {name} | final T | $(tail -n 1 {name}.dat | cut -d' ' -f2) | 500 atoms | {name}.dat"
    add = f'sed -i -e "/^- {name} /d" -e "/^### Key results/a {line}" projects/memory.md'
    return [call("shell", command=add), f"The {name} run has settled.\n{DONE}"]


def decide(prompt: str) -> Turn:
    hot = "echo {} >>ledger; lmp -log none -in in.hot"
    if "<request>" in prompt:
        assert "density 0.8442" in prompt
        return [json.dumps({"assumptions": ["500 atoms suffice."], "tasks": TASKS})]
    if "<record>" in prompt:
        return ["The **hot** crystal melts & the cold one doesn't: 100% as in {the} #paper, $T_1$."]
    if "# Task figure" in prompt:
        folder = re.findall(r"summary.md in (\S+),", prompt)[0]
        return [call("write_file", path=f"{folder}run_plot.sh", content=PLOT), DONE]
    told = prompt.partition("# Task")[0]
    if "# Task cold" in prompt:
        script = "#!/bin/bash\n#SBATCH -n 2\necho cold >>ledger\n"
        script += "mpirun --allow-run-as-root -n 2 lmp -log none -in in.cold\n"
        submit = [call("write_file", path="cold.sh", content=script)]
        submit += [call("shell", command="sbatch cold.sh")]
        start: Turn = [write_input("cold", 0.1, "lj/cut"), *submit, "Submitted."]
        return record("cold") if "completed, exit code 0" in told else start
    if "completed, exit code 0" in told:
        return record("hot")
    if "failed, exit code 1" in told and "Unrecognized pair style" in told:
        mended = call("start_job", name="mended", command=hot.format("mended"))
        return [write_input("hot", 3.0, "lj/cut"), mended, "Mended."]
    first = call("start_job", name="first", command=hot.format("first"))
    return [write_input("hot", 3.0, "lj/cutt"), first, DONE]


def prepare(binary: str, root: Path) -> Place:
    place = Place(binary, root, endpoint(decide))
    (root / "hpc.json").write_text(json.dumps(PROFILE))
    paper = subprocess.check_output(["typst", "compile", "-", "-"], input=PAPER.encode())
    place.variables["EMELEX_ARXIV_URL"] = serve(lambda at, _: paper * (at == "/pdf/2401.01234"))
    return place


def queue(place: Place) -> list[str]:
    return place.shell("squeue --noheader --states=all --format='%i %j'").splitlines()


def verify(place: Place, before: list[str]) -> None:
    names = [line.split()[1].split(".")[0] for line in queue(place) if line not in before]
    ran = (place.work / "ledger").read_text().split()
    assert sorted(names) == sorted(ran) == ["cold", "first", "mended"], (names, ran)
    [folder] = (place.work / "projects/reproduce").iterdir()
    report = (folder / "report.md").read_text()
    for phrase in [
        "4 of 4 tasks are done",
        "no check that tests the work: figure.",
        '"first"',
        "failed, exit code 1",
        "![temperature.png](../../../temperature.png)",
        "`test -s temperature.png` was written by the user, and passed.",
    ]:
        assert phrase in report, (phrase, report)
    for name in ("hot", "cold"):
        digest = place.shell(f"sha256sum {name}.dat").split()[0]
        commit = place.shell(f"git log -1 --format=%H {name}.dat").strip()
        assert f"`{digest}`, commit `{commit}`. The value appears in it." in report, report
    assert "outside the sandbox." not in report
    assert b"/Image" in (folder / "report.pdf").read_bytes()
    assert not (changed := place.shell("git status --short")), changed


def rerun(place: Place) -> None:
    results = "hot.dat cold.dat temperature.png"
    for variable in ("", "EMELEX_LOCAL=1"):
        place.shell(
            f"""export OMPI_MCA_oob_tcp_if_include=lo  # the rig has no other interface
            git clone -q . ../clone; cd ../clone; rm {results}
            {variable} projects/reproduce/*/00_run_all.sh
            git diff --exit-code {results} >&2; rm -rf ../clone"""
        )


def milestone(event: Json) -> str:
    return json.dumps(
        [event.get(key) for key in ("type", "task", "iteration", "name", "arguments")]
    )


def kill_repeatedly(place: Place, events: list[Json], seed: int) -> None:
    """Kills soon after points drawn from a whole run, or while starting if they have gone by."""
    chance = random.Random(seed)
    kinds = {"stage", "plan_ready", "iteration_started", "tool_call", "checked", "task_ended"}
    milestones = list(dict.fromkeys(milestone(it) for it in events if it["type"] in kinds))
    submissions = [at for at, it in enumerate(milestones) if "start_job" in it or "sbatch c" in it]
    points = submissions + chance.choices(range(len(milestones)), k=KILLS - len(submissions))
    points, reached = sorted(points), -1
    while points:
        process = place.start(*COMMAND)
        assert process.stdout
        if points[0] <= reached:
            time.sleep(chance.uniform(0, 0.2))
        while points[0] > reached and (line := process.stdout.readline()):
            if (seen := milestone(json.loads(line))) in milestones:
                reached = max(reached, milestones.index(seen))
        time.sleep(chance.expovariate(1 / 0.03))
        process.kill()
        process.communicate()
        assert process.returncode in (0, -9)
        if process.returncode == 0:
            reached = len(milestones)
        else:
            points.pop(0)
    place.run(*COMMAND)


def main() -> None:
    binary, seed = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1
    with tempfile.TemporaryDirectory() as scratch:
        place = prepare(binary, Path(scratch) / "whole")
        before = queue(place)
        events = place.run(*COMMAND)
        verify(place, before)
        turns = [event["task"] for event in events if event["type"] == "iteration_started"]
        assert turns[:2] == ["hot", "cold"] and len(turns) == 6, turns
        print("ok reproduce: a job fails and is mended, and the report has its evidence")
        rerun(place)
        print("ok 00_run_all.sh gives the same bytes in a clean clone, with and without SLURM")

        place = prepare(binary, Path(scratch) / "killed")
        before = queue(place)
        kill_repeatedly(place, events, seed)
        verify(place, before)
        print(f"ok after {KILLS} kills, each job was submitted once (seed {seed})")


if __name__ == "__main__":
    main()
