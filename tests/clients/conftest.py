import os

# The examples build their models from a config; nothing may reach for a hub.
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
