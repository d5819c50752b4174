import json


def user(text):
    return [{"role": "user", "content": text}]


def jsonl(*rows):
    return b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)


def tokens(result):
    return [each["token_ids"] for each in result["completions"]]
