"""What users do to an output folder, and what it then holds."""

import shutil


def contents(folder):
    """Every file but Stoker's bookkeeping."""
    files = (file for file in folder.rglob("*") if file.is_file())
    found = {str(file.relative_to(folder)): file.read_bytes() for file in files}
    return {key: data for key, data in found.items() if not key.startswith(".stoker")}


def put(folder, keys):
    """Writes the user's own files, and returns them as `contents` would."""
    files = {key: b'{"step": 1, "mine": "%s"}\n' % key.encode() for key in keys}
    for key, data in files.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
    return files


def damage_some(dice, folder, patterns):
    """Deletes or cuts short one match each of one to three of the patterns."""
    for pattern in dice.sample(patterns, dice.randint(1, 3)):
        if matches := sorted(folder.glob(pattern)):
            path = dice.choice(matches)
            if path.is_dir():
                shutil.rmtree(path)
            elif dice.random() < 0.6:
                path.unlink()
            else:
                path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
