"""An OpenAI-compatible front that sends each request to the engine that can start it soonest."""
