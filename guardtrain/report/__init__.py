"""What is made of a log: a headline, text, JSON, Markdown and the Memory tab."""
