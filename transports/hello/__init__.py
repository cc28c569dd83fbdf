"""The hello that starts every connection, and the rule on who may connect."""
