import subprocess

from tests.support.programs import ROOT, missing, program

GENERATED = "evictd_proto/v1/*_pb2*"


def test_the_generated_code_is_current(tmp_path):
    if not (ROOT / ".tools/protoc").exists():
        missing("the code generator", "run `make proto`")
    subprocess.run([ROOT / "proto/generate.sh", tmp_path], check=True)
    fresh, committed = (
        {path.name: path.read_text() for path in root.glob(GENERATED)} for root in (tmp_path, ROOT / "proto")
    )
    assert len(fresh) == 6
    assert fresh == committed, "run `make proto`"


def test_buf_lint_passes_with_a_comment_on_everything(tmp_path):
    linted = subprocess.run(
        [program("buf"), "lint"],
        cwd=ROOT / "proto",
        env={"BUF_CACHE_DIR": tmp_path},
        capture_output=True,
        text=True,
    )
    assert (linted.returncode, linted.stdout) == (0, "")
