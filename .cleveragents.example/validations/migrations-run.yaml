name: migrations-run
description: The migrations run in order on an empty database
code: |
  import pathlib, sqlite3

  def run(params):
      database = sqlite3.connect(":memory:")
      for path in sorted(pathlib.Path().glob("*.sql")):
          try:
              database.executescript(path.read_text())
          except sqlite3.Error as error:
              return {"passed": False, "message": f"{path}: {error}"}
      return {"passed": True}
