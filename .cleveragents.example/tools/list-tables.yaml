name: list-tables
description: List the tables that the migrations create
read_only: true
code: |
  import pathlib, sqlite3

  def run(params):
      database = sqlite3.connect(":memory:")
      for path in sorted(pathlib.Path("api/migrations").glob("*.sql")):
          database.executescript(path.read_text())
      return {"tables": [name for name, in database.execute("select name from sqlite_master where type = 'table'")]}
output_schema:
  required: [tables]
