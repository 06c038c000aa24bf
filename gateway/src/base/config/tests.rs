use super::*;

fn error(text: &str) -> String {
    Config::from_text(text, None).unwrap_err().to_string()
}

const POOL: &str = "[pools.t4]\nbackends = [\"t4.example.org:8001\"]\n";

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = format!("# Zürich\n{POOL}[scheduling]\nhold = \"5s\"\n");
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1: Vec<u8> = clean.chars().map(|c| c as u8).collect();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes();
    for bytes in [windows, clean.replace('\n', "\r").into_bytes(), utf16, latin1] {
        let config = Config::from_text(&bytes, None).unwrap();
        assert_eq!(config.backends[0].grpc.to_string(), "t4.example.org:8001");
        assert_eq!(config.scheduling.hold, Duration::from_secs(5));
    }
}

#[test]
fn errors_name_the_line_and_the_fix() {
    for (rest, expected) in [
        ("windw = 3", "t.toml:3: unknown key `windw`; did you mean `window`?"),
        (
            "[pools.b]\nbackends = [{ grcp = \"a:1\" }]",
            "t.toml:4: unknown key `grcp`; did you mean `grpc`?",
        ),
        (
            "[pools.b]\nbackends = [\n\"a\"]",
            "t.toml:5: the address `a` has no port; write it as HOST:PORT",
        ),
        (
            "[pools.b]\nbackends = [\"::1:8001\"]",
            "t.toml:4: the address `::1:8001` is ambiguous; put IPv6",
        ),
        (
            "[pools.b]\nbackends = [\"grpc://T4.example.org:8001/\"]",
            "t.toml:4: `t4.example.org:8001` is already in pool `t4`",
        ),
        ("headers = { te = \"x\" }", "t.toml:3: a name in `headers` is invalid, or is one that"),
        ("headers = { key = \"a\\nb\" }", "t.toml:3: the value of `key` must be one line"),
        ("headers = [\"key: secret\"]", "t.toml:3: `headers` must be a table of texts"),
        ("[pools.b]", "t.toml:3: pool `b` has no backends"),
        ("[models.m]\nprefer = [\"T4\"]", "t.toml:4: there is no pool `T4`; did you mean `t4`?"),
        (
            "[scheduling]\npolicy = \"round_robin\"",
            "t.toml:4: unknown value `round_robin`; did you mean `round-robin`?",
        ),
        ("[scheduling]\nhold = 60", "t.toml:4: `60` is not a time with a unit"),
        (
            "[limits]\nmemory = \"300MiB\"",
            "t.toml:4: `memory` is less than twice `message_size`; raise it to 512",
        ),
        ("[endpoints.a]\n[endpoints.b]", "t.toml:4: 127.0.0.1:8000 is already in use at t.toml:3"),
    ] {
        let message = error(&format!("{POOL}{rest}"));
        assert!(message.starts_with(expected), "{message}");
    }
    assert!(error("[pools.a]\nbackends = [“a:1”]").contains("curly quotes"));
}

#[test]
fn a_reload_keeps_the_index_of_each_pool() {
    let before = Config::from_text(POOL, None).unwrap();
    let after =
        Config::from_text(format!("[pools.new]\nbackends = [\"b:1\"]\n{POOL}"), Some(&before))
            .unwrap();
    let indices: Vec<_> = after.pools.iter().map(|pool| (pool.name.as_str(), pool.index)).collect();
    assert_eq!(indices, [("new", 1), ("t4", 0)]);
}
