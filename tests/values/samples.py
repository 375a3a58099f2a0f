"""What real libraries stored, by key. make_samples.py says how."""

import base64
import json
from pathlib import Path

HERE = Path(__file__).parent
SAMPLES = {
    key: value if isinstance(value, dict) else base64.b64decode(value)
    for key, value in json.loads((HERE / "samples.json").read_text()).items()
}
STRINGS = {key: value for key, value in SAMPLES.items() if isinstance(value, bytes)}
SCHEMA = (HERE / "schema.sql").read_text()
