-- The tables that NDIF looks keys up in. Without a database it would trust every request.
CREATE TABLE users (user_id integer PRIMARY KEY, email text);
CREATE TABLE keys (key_id uuid PRIMARY KEY, user_id integer REFERENCES users);
CREATE TABLE user_tags (user_tag_id integer PRIMARY KEY, name text);
CREATE TABLE key_user_tag_assignments (
    key_id uuid REFERENCES keys,
    user_tag_id integer REFERENCES user_tags
);

INSERT INTO users VALUES (1, 'untrusted@example.invalid'), (2, 'trusted@example.invalid');
INSERT INTO keys VALUES (:'untrusted_key', 1), (:'trusted_key', 2);

-- Only a key with this tag skips the sandbox.
INSERT INTO user_tags VALUES (1, 'trusted');
INSERT INTO key_user_tag_assignments VALUES (:'trusted_key', 1);
