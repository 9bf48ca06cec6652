name: builtin/fix-checks
description: Make the failing checks pass
tags: [debugging]
arguments:
  - name: symptom
    description: What is known of the failure, such as a log or a test's name
long_description: |
  Make the failing checks pass

  Run the required checks, or the project's own tests if none are set, and read the first failure. Find its cause
  before you edit: reproduce it alone, and look at what changed recently. Fix the code, not the test, unless the test
  is plainly wrong; if so, record that decision.
  {% if symptom %}
  What is known: {{ symptom }}
  {% endif %}
definition_of_done: The checks pass, the cause is fixed rather than hidden, and the summary names that cause.
contract:
  required_evidence_tools: [run_command]
