"""The wall time of the README's commands, start-up included, on a laptop run and on GPT-2."""

from tools import MODULE_PREFIX
from tools.bench.harness import Harness
from tools.bench.inputs import write_text_files
from tools.bench.workers import Result

# In order, since each reads what earlier ones wrote. {out} is a temporary directory.
COMMANDS = """
data.prepare {out}/mine {text} --vocab_size=2048
tools.sweep laptop --dataset={out}/mine --arms=baseline_doc_mask,bos_override --seeds=1 \
    --max_iters=10 --out_dir={out}/sweep
analyze.evaluate {run} --conditions=FP8 --picture={out}/stress.png
analyze.evaluate {run} --conditions=W4 --picture={out}/stress.png
analyze.evaluate {out}/sweep --picture={out}/stress.png
analyze.report {out}/sweep --out_dir={out}/report
analyze.figures {run} --out_dir={out}/figures
sample --out_dir={run}
tools.export {run} --out_dir={out}/export
sample --init_from=gpt2 --num_samples=1 --max_new_tokens=100
analyze.figures gpt2 --out_dir={out}/gpt2-figures
analyze.evaluate gpt2 --dataset={out}/mine --rows=2 --block_size=128 --picture={out}/stress.png
tools.graft gpt2 --out_dir={out}/graft
""".strip().splitlines()


def benchmark_commands(harness: Harness) -> list[Result]:
    """Run each of COMMANDS once. Those on GPT-2 download it if it is not cached."""
    directory = harness.temp_directory
    (text_file,) = write_text_files(directory / "commands", harness.text_path, 10, 1)
    paths = {"out": directory, "text": text_file, "run": directory / "sweep/bos_override-seed1"}
    rows = []
    for command in COMMANDS:
        module, *args = command.split()
        _, usage = harness.run_python(
            "-m", MODULE_PREFIX + module, *(x.format(**paths) for x in args)
        )
        label = " ".join(x for x in args if "={out}" not in x)
        rows.append({"job": module, "who": label, "wall_sec": usage["wall_sec"]})
    return rows
