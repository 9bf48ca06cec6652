# Runs the plans that `cleveragents plan publish` has queued, and opens their pull requests.
# Set the variable CLEVERAGENTS_SOURCE to the pip requirement (a git+https URL, pinned to a commit),
# and the secret ANTHROPIC_API_KEY or OPENAI_API_KEY.
name: CleverAgents
on:
  push:
    branches: ["cleveragents/**"]
  workflow_dispatch:
permissions:
  contents: write
  issues: write
  pull-requests: write
jobs:
  worker:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      # `cleveragents trust` trusts the checked-out definitions, so use the reviewed ones on the default branch.
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.repository.default_branch }}
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: pip install "$SOURCE"
        env:
          SOURCE: ${{ vars.CLEVERAGENTS_SOURCE }}
      - run: cleveragents trust --yes && cleveragents worker --once --publish
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          GITHUB_TOKEN: ${{ github.token }}
          GITEA_TOKEN: ${{ github.token }}
