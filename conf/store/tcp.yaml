name: tcp
