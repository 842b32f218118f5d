"""The time and the peak memory that hookloop-hf needs to read a large source in each container.

    python benchmarks/hf_data.py [--rows 250000]

Each measurement is a process of its own. It opens the file, checks every row, and reads 10,000 at
random, with no tokenizer. Memory is the peak resident set over that after the imports, on Linux.
"""

import argparse
import gzip
import multiprocessing
import os
import random
import re
import shutil
import tempfile
import time
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FILES = ("a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "saved")


def write(folder: Path, rows: int) -> None:
    import datasets
    from pyarrow import parquet

    datasets.disable_progress_bars()
    draw = random.Random(0).randbytes
    columns = {key: [draw(500).hex() for _ in range(rows)] for key in ("prompt", "completion")}
    data = datasets.Dataset.from_dict(columns)
    data.save_to_disk(folder / "saved")
    data.to_csv(folder / "a.csv")
    data.to_json(folder / "a.jsonl")
    data.to_pandas().to_json(folder / "a.json", orient="records")
    parquet.write_table(data.data.table, folder / "a.parquet", row_group_size=rows)
    with (folder / "a.jsonl").open("rb") as plain, gzip.open(folder / "a.jsonl.gz", "wb", 1) as out:
        shutil.copyfileobj(plain, out)


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(path: Path) -> tuple[float, float]:
    import datasets  # noqa: F401

    from hookloop_hf import Source
    from hookloop_hf._data.parsing import RowParser
    from hookloop_hf._data.parts import parts_of
    from hookloop_hf._data.samples import scan
    from hookloop_hf._notices import Notices

    encoder = types.SimpleNamespace(check=lambda record: [], encode=lambda record: record)
    before, start = peak_mb(), time.perf_counter()
    parts = parts_of(Source(files=[path]), "train", Notices())
    samples = scan(parts, RowParser(), encoder, "train", {}).splits["train"]
    for index in random.Random(0).choices(range(len(samples)), k=10_000):
        samples[index]
    return time.perf_counter() - start, peak_mb() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=250_000, help="of 2 kB each")
    rows = parser.parse_args().rows
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        folder = Path(name)
        os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
        pool.submit(write, folder, rows).result()
        print("| Container | First launch | Later launches | Peak memory |\n|---|---|---|---|")
        for file in FILES:
            first, memory = pool.submit(measure, folder / file).result()
            later, _ = pool.submit(measure, folder / file).result()
            print(f"| `{file}` | {first:.1f} s | {later:.1f} s | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
