"""`treedraft generate --input FILE --output FILE`."""
