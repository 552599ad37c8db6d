import json

from megatron_lite import main

# The second flag changes nothing on a system that has Landlock.
RUN_CODE = ("--allow-code-execution", "--allow-file-access")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(*words):
    return main([str(word) for word in words])


def scores_of(output, *words):
    assert run("evaluate", *words, "--output", output) == 0
    return json.loads(output.read_text())
