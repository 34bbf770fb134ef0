//! Renders `mpictl usage` as a table, as JSON or as CSV. Memory is counted in GiB hours.

use mpictl_proto::v1::UserUsage;
use serde_json::{Map, Value};

use crate::console::escape;
use crate::failure::Failure;

/// The names of the figures in JSON and CSV, in the order of [`hours`].
const KEYS: [&str; 6] = [
    "core_hours_booked",
    "core_hours_used",
    "gpu_hours_booked",
    "gpu_hours_used",
    "memory_gib_hours_booked",
    "memory_gib_hours_used",
];

const MONTHS: &str =
    "january february march april may june july august september october november december";

pub fn table(users: &[UserUsage]) -> String {
    let row = |user: &UserUsage| {
        let [a, b, c, d, e, f] = hours(user).map(|hours| format!("{hours:.2}"));
        [user.user.clone(), user.jobs.to_string(), a, b, c, d, e, f]
    };
    let header = ["USER", "JOBS", "CORE HOURS", "USED", "GPU HOURS", "USED", "GiB HOURS", "USED"];
    super::table::render(header, users.iter().map(row))
}

pub fn json(users: &[UserUsage]) -> Result<String, Failure> {
    let object = |user: &UserUsage| {
        let named = [("user", Value::from(user.user.as_str())), ("jobs", user.jobs.into())];
        let all = named.into_iter().chain(KEYS.into_iter().zip(hours(user).map(Value::from)));
        all.map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>()
    };
    super::json::render(&users.iter().map(object).collect::<Vec<_>>())
}

pub fn csv(users: &[UserUsage]) -> String {
    let row = |user: &UserUsage| {
        let figures = hours(user).map(|hours| format!("{hours:.6}"));
        format!("\n{},{},{}", text_cell(&user.user), user.jobs, figures.join(","))
    };
    format!("user,jobs,{}{}", KEYS.join(","), users.iter().map(row).collect::<String>())
}

/// Quotes a text. An apostrophe keeps a spreadsheet from taking it for a formula, a number, a date or a
/// truth value.
fn text_cell(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let word = lower.trim_end_matches(|c: char| !c.is_ascii_alphabetic());
    let is_date =
        word.len() >= 3 && word != lower && MONTHS.split(' ').any(|it| it.starts_with(word));
    let is_word = lower.starts_with(|c: char| c.is_ascii_alphabetic());
    let guard = if is_word && !is_date && lower.parse::<bool>().is_err() { "" } else { "'" };
    format!("\"{guard}{}\"", escape(text).replace('"', "\"\""))
}

fn hours(user: &UserUsage) -> [f64; 6] {
    let usage = user.usage.unwrap_or_default();
    let (booked, used) = (usage.booked.unwrap_or_default(), usage.used.unwrap_or_default());
    let gib = f64::from(1 << 30);
    let memory = [booked.memory_byte_seconds / gib, used.memory_byte_seconds / gib];
    [
        booked.core_seconds,
        used.core_seconds,
        booked.gpu_seconds,
        used.gpu_seconds,
        memory[0],
        memory[1],
    ]
    .map(|seconds| seconds / 3600.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_spreadsheet() {
        assert_eq!(
            ["Jan1", "true", "jan", "u1"].map(|it| text_cell(it).contains('\'')),
            [true, true, false, false]
        );
        let cells = ["analyst", "@SUM", "007", "=1,\"2\"\n"].map(text_cell);
        assert_eq!(cells, [r#""analyst""#, r#""'@SUM""#, r#""'007""#, r#""'=1,""2""\n""#]);
    }
}
