"""What other libraries' errors mean. They are known by name, and never imported."""
