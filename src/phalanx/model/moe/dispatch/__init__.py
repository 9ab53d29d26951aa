"""Taking tokens to their experts and back. An algorithm only plans a `Route`, which the dispatcher follows."""
