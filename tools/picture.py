"""Makes the README's picture: the top of a report, as Chromium shows it.

python tools/picture.py [profile.json]    with no file, it profiles examples/pipeline.py here
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


def main() -> None:
    browser = shutil.which("chromium") or sys.exit("The picture needs Chromium: sudo apt-get install chromium")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        source = [os.path.abspath(sys.argv[1])] if sys.argv[1:] else ["examples/pipeline.py"]
        command = "report" if sys.argv[1:] else "profile"
        subprocess.run([sys.executable, "-m", "spoc", command, "--html", page, *source], cwd=ROOT, check=True)
        flags = [*_FLAGS.split(), "disable-sync", "hide-scrollbars", "window-size=1160,1135", f"user-data-dir={folder}"]
        flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        flags.append(f"screenshot={ROOT / 'docs' / 'report.png'}")
        subprocess.run([browser, *(f"--{flag}" for flag in flags), page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    main()
