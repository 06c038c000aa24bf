//! The labels of one line of Prometheus's text format.

pub fn labels(line: &str) -> impl Iterator<Item = (&str, String)> {
    let mut rest = line.split_once('{').map_or("", |(_, labels)| labels);
    std::iter::from_fn(move || {
        let (key, quoted) = rest.split_once("=\"")?;
        let (mut chars, mut value) = (quoted.chars(), String::new());
        while let Some(next) = chars.next().filter(|&next| next != '"') {
            value.push(match next {
                '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                plain => plain,
            });
        }
        rest = chars.as_str();
        Some((key.trim_start_matches([',', ' ']), value))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_pose_as_labels() {
        let found: Vec<_> =
            super::labels(r#"m{model="a,tenant=",tenant="b\",pool=\"c\\"} 1"#).collect();
        assert_eq!(found, [("model", "a,tenant=".into()), ("tenant", r#"b",pool="c\"#.into())]);
    }
}
