# Runs the plans that `cleveragents plan publish` has queued. Include this file from .gitlab-ci.yml, and schedule it.
# Set the variables CLEVERAGENTS_SOURCE (the pip requirement, pinned to a commit), PUSH_TOKEN (a project access
# token with write_repository) and ANTHROPIC_API_KEY or OPENAI_API_KEY.
cleveragents:
  image: python:3.15
  # `cleveragents trust` trusts the checked-out definitions, so use the reviewed ones on the default branch.
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH && ($CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web")
  variables:
    GIT_DEPTH: "0"
  script:
    - pip install "$CLEVERAGENTS_SOURCE"
    - git checkout -B "$CI_DEFAULT_BRANCH"
    - git remote set-url origin "$CI_PROJECT_URL.git"
    - git config credential.helper '!f() { echo username=worker; echo "password=$PUSH_TOKEN"; }; f'
    - cleveragents trust --yes
    - cleveragents worker --once --publish
