# Requires mini-swe-agent on the PATH, and `cleveragents trust` for network access and the API key.
name: mini
description: Delegate the goal to mini-swe-agent
type: external
command: mini --yolo --exit-immediately --model "$MODEL" --output "$TMPDIR/run.json" --task {{ prompt }}
network: true
timeout: 30m
env:
  MODEL: ${CLEVERAGENTS_PROVIDER_MODEL}
  OPENAI_API_KEY: ${OPENAI_API_KEY}
  OPENAI_BASE_URL: ${OPENAI_BASE_URL:}
  MSWEA_CONFIGURED: "1"
  MSWEA_COST_TRACKING: ignore_errors
  LITELLM_LOCAL_MODEL_COST_MAP: "True"
