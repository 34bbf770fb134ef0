//! Matches the name of a variable against patterns such as `SLURM_*`.

/// Says whether some pattern matches `name`. A final `*` matches any ending.
pub fn matches_any(name: &[u8], patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix.as_bytes()),
        None => name == pattern.as_bytes(),
    })
}
