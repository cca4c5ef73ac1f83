"""Runs one job to its end, and watches the memory of all its processes from outside."""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

_HERE = Path(__file__).parent
_SAMPLE_SECONDS = 0.25

_TRL = (
    "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --bf16 false "
    "--use_peft --use_cpu --num_train_epochs 3 --eval_strategy epoch --save_strategy epoch "
    "--per_device_train_batch_size 2 --per_device_eval_batch_size 2 "
    "--dataloader_num_workers 2 --output_dir {out}"
)

# What follows `python`. Where a package has no training script, a few lines call its parts.
JOBS = {
    "ultralytics": "{bin}/yolo detect train model=yolo11n.yaml data={data}/boxes.yaml epochs=3 "
    "imgsz=416 batch=8 nbs=8 workers=2 project={out}",
    "timm": "{jobs}/timm_classifier.py {data} {out}",
    "torchvision": "{jobs}/torchvision_detector.py {data} {out}",
    "trl-sft": f"-m trl.scripts.sft {_TRL} --dataset_name {{data}}/chats",
    "trl-dpo": f"-m trl.scripts.dpo {_TRL} --dataset_name {{data}}/choices",
    "sentence-transformers": "{jobs}/sentence_embeddings.py {data} {out}",
    "lightning": "{jobs}/lightning_classifier.py {data} {out}",
}

TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class JobFailedError(Exception):
    pass


def run_job(name: str, data: Path, log: Path, budget_bytes: int = 0, **environment: str) -> dict:
    """With no budget, it is plain Python."""
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        out = Path(folder)
        places = {"bin": Path(sys.executable).parent, "jobs": _HERE / "jobs"}
        command = [word.format(data=data, out=out, **places) for word in JOBS[name].split()]
        if budget_bytes:
            command = ["-m", "snugfit", "run", "--json", f"--memory={budget_bytes}", *command]
        environment = os.environ | _settings(out) | environment
        started, peak_bytes = time.perf_counter(), 0
        with log.open("w") as errors, (out / "printed").open("w") as printed:
            process = psutil.Popen(
                [sys.executable, *command], env=environment, cwd=out, stdout=printed, stderr=errors
            )
            while process.poll() is None:
                peak_bytes = max(peak_bytes, _proportional_bytes(process))
                time.sleep(_SAMPLE_SECONDS)
        if process.returncode:
            raise JobFailedError(f"it ended with status {process.returncode}. See {log}")
        record = json.loads((out / "record.json").read_text())
        record["stats"] = json.loads((out / "printed").read_text()) if budget_bytes else None
    peak_bytes = max(peak_bytes, record["own_peak_bytes"])
    return record | {"peak_bytes": peak_bytes, "seconds": time.perf_counter() - started}


def _settings(out: Path) -> dict[str, str]:
    """The probe, and what keeps the libraries from reporting to their makers or fetching a font."""
    import matplotlib

    (out / "Ultralytics").mkdir()
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, out / "Ultralytics/Arial.ttf")
    return {
        "PYTHONPATH": str(_HERE / "probe"),
        "BENCHMARK_RECORD": str(out / "record.json"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "YOLO_OFFLINE": "true",
        "YOLO_CONFIG_DIR": str(out),
    }


def _proportional_bytes(process: psutil.Process) -> int:
    """0 if a process has come or gone meanwhile, since the others' shares have then changed."""
    try:
        children = process.children(recursive=True)
        total_bytes = sum(one.memory_full_info().pss for one in (process, *children))
        return total_bytes * (children == process.children(recursive=True))
    except psutil.Error:
        return 0
