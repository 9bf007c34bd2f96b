"""The LLM agents: the endpoint, the tool loop, and one module for each role."""
