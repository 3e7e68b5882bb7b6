"""Speed and accuracy, measured beside llama.cpp. See docs/performance.md."""
