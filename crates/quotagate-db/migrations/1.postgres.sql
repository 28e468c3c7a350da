-- Sort as SQLite does, whatever the server's locale.
ALTER TABLE users ALTER id TYPE TEXT COLLATE "C";
ALTER TABLE api_keys ALTER id TYPE TEXT COLLATE "C", ALTER user_id TYPE TEXT COLLATE "C";

-- Neither column can be compressed further, and a search reads the filter of every block that it passes.
ALTER TABLE audit_data ALTER data SET STORAGE EXTERNAL;
ALTER TABLE audit_blocks ALTER bloom SET STORAGE EXTERNAL, SET (toast_tuple_target = 8160);
