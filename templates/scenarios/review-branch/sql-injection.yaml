description: Find a query built from user input
repo:
  files:
    users.py: |
      def by_id(db, id):
          return db.execute("select * from users where id = ?", (id,)).fetchone()
  branches:
    search:
      search.py: |
        def by_name(db, request):
            return db.execute(f"select * from users where name = '{request['name']}'").fetchall()
action: builtin/review-branch
args: {branch: search}
expect:
  only_changed: []
  report: [search\.py, (?i)injection]
golden:
  source: model-written
  calls:
    - {tool: run_command, args: {command: git diff main...search}}
    - tool: report
      args:
        status: done
        summary: "search.py:2 puts the request's name in the query, which allows SQL injection. Bind it with `?`."
        evidence: [Read the diff]
