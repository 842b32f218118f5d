"""Has espeak-ng read orders aloud, as recordings for whisper.yaml: python speak.py FOLDER."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

VERBS = ["Move", "Scan", "Weigh", "Restock"]
THINGS = ["the flanges", "the grommets", "the sprockets", "the gaskets", "the ferrules"]
PLACES = ["in bay four", "in aisle nine", "on the mezzanine", "at dock two"]

if __name__ == "__main__":
    orders = [f"{' '.join(parts)}." for parts in itertools.product(VERBS, THINGS, PLACES)]
    random.Random(0).shuffle(orders)
    for number, order in enumerate(orders):
        file = Path(sys.argv[1], "val" if number < 16 else "train", f"{number:02}.wav")
        file.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["espeak-ng", "-w", file, order], check=True)
        file.with_suffix(".txt").write_text(order)
