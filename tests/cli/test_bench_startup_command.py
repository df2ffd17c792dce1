import json

import pytest

from graphcomp._cli import main
from tests.models import checkpoints


@pytest.mark.slow
def test_a_warm_start_traces_and_compiles_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # from empty caches, scalar C++ builds much sooner
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")  # a fallback ends the process
    folder, results = checkpoints.write(tmp_path / "model", num_hidden_layers=1), tmp_path / "result.jsonl"
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "startup", str(folder), "--input-len", "4", "--result-filename", str(results)])

    rows = {(row["mode"], row["cache"]): row for row in map(json.loads, results.read_text().splitlines())}
    cold, warm = rows["compiled", "cold"], rows["compiled", "warm"]
    assert len(rows) == 4 and "added by compiling" in capsys.readouterr().out
    assert (cold["traces"], warm["traces"], warm["compiled"]) == (2, 0, 0)
    assert "import Dynamo" in cold["phases"] and "import Dynamo" not in warm["phases"]
