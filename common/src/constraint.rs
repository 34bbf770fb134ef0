//! Parses and evaluates the expressions of `--constraint`.
//!
//! An attribute's value is text, and is read as Mesos reads it: `[1-5,9-9]` is ranges, anything
//! numeric is a number, and the rest is a word. Names and words are case-sensitive, but a host's name is
//! compared as it is everywhere else.

use std::fmt;
use std::str::FromStr;

use regex_lite::{Regex, RegexBuilder};

use crate::host_names::same_host;

/// The most constraints that one job may have.
pub const MAX_CONSTRAINTS: usize = 64;
/// The greatest length of one constraint.
pub const MAX_BYTES: usize = 4096;
const MAX_REGEX_BYTES: usize = 256 << 10;

/// Text that is not a constraint, with the reason.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{item:?} is not a constraint: {cause}")]
pub struct ConstraintError {
    item: String,
    cause: String,
}

/// A job's constraints. A node must meet all of them.
#[derive(Debug, Clone, Default)]
pub struct Constraints(Vec<Constraint>);

/// A test of one attribute of a node. It is displayed as the user wrote it.
#[derive(Debug, Clone)]
pub struct Constraint {
    text: String,
    key: String,
    test: Test,
}

/// What a constraint asks of its attribute.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Test {
    /// `K` or `K:`
    Present,
    /// `K:V1,V2`, as in `spark.mesos.constraints`: a number must be at least one of the values.
    Satisfies(Vec<String>),
    OneOf(Vec<String>),
    NoneOf(Vec<String>),
    AtLeast(f64),
    AtMost(f64),
    Matches(Regex),
}

impl Constraints {
    /// Parses expressions, each of which holds constraints joined by `;`. Empty ones are skipped.
    pub fn parse(expressions: &[impl AsRef<str>]) -> Result<Self, ConstraintError> {
        let items = expressions.iter().flat_map(|expression| expression.as_ref().split(';'));
        let items: Vec<&str> = items.map(str::trim).filter(|item| !item.is_empty()).collect();
        if let Some(item) = items.get(MAX_CONSTRAINTS) {
            return Err(ConstraintError::new(
                item,
                format!("a job may have at most {MAX_CONSTRAINTS}"),
            ));
        }
        items.into_iter().map(str::parse).collect::<Result<_, _>>().map(Self)
    }

    /// Returns the first constraint that a node fails. `attribute` looks up the node's attributes
    /// by name.
    pub fn first_unmet<'a>(
        &self,
        attribute: impl Fn(&str) -> Option<&'a str>,
    ) -> Option<&Constraint> {
        self.0.iter().find(|constraint| !constraint.holds(attribute(&constraint.key)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Constraint> {
        self.0.iter()
    }
}

impl Constraint {
    /// Returns the name of the attribute that is tested.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn test(&self) -> &Test {
        &self.test
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether an attribute with this value passes the test. A missing attribute passes only `!=`.
    pub fn holds(&self, value: Option<&str>) -> bool {
        let Some(value) = value else { return matches!(self.test, Test::NoneOf(_)) };
        let is_host = ["host", "hostname"].contains(&self.key());
        let is = |wanted: &String| equals(value, wanted) || is_host && same_host(value, wanted);
        let any = |wanted: &[String]| wanted.iter().any(is);
        match (&self.test, number(value)) {
            (Test::Present, _) => true,
            (Test::Satisfies(wanted), Some(have)) => {
                wanted.iter().filter_map(|it| number(it)).any(|least| have >= least)
            }
            (Test::Satisfies(wanted) | Test::OneOf(wanted), _) => any(wanted),
            (Test::NoneOf(unwanted), _) => !any(unwanted),
            (Test::AtLeast(least), have) => have.is_some_and(|have| have >= *least),
            (Test::AtMost(most), have) => have.is_some_and(|have| have <= *most),
            (Test::Matches(pattern), _) => pattern.is_match(value),
        }
    }
}

/// Whether `value` is the wanted word, is the wanted whole number, or has ranges that hold the
/// wanted number. Fractions are compared as text, because version 3.10 is not 3.1.
fn equals(value: &str, wanted: &str) -> bool {
    let within = |wanted: f64| {
        let ranges = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let mut bounds = ranges
            .into_iter()
            .flat_map(|ranges| ranges.split(','))
            .filter_map(|range| range.split_once('-'));
        bounds.any(|(low, high)| {
            number(low).zip(number(high)).is_some_and(|(low, high)| (low..=high).contains(&wanted))
        })
    };
    value == wanted
        || number(wanted).is_some_and(|wanted| {
            (number(value) == Some(wanted) && wanted.fract() == 0.0) || within(wanted)
        })
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

impl FromStr for Constraint {
    type Err = ConstraintError;

    fn from_str(text: &str) -> Result<Self, ConstraintError> {
        let invalid = |cause: &str| ConstraintError::new(text, cause);
        if text.len() > MAX_BYTES {
            return Err(invalid(&format!("it is longer than {MAX_BYTES} bytes")));
        }
        let (key, rest) =
            text.split_at(text.find([':', '=', '!', '<', '>', '~']).unwrap_or(text.len()));
        let operator = ["!=", ">=", "<=", "==", ":", "=", "~"]
            .into_iter()
            .find(|operator| rest.starts_with(operator));
        let (key, operand) = (key.trim(), rest[operator.map_or(0, str::len)..].trim());
        if key.is_empty() || key.contains(char::is_whitespace) {
            return Err(invalid("it must start with one attribute's name"));
        }
        let values = || {
            let values: Vec<String> =
                operand.split(',').map(|value| value.trim().to_owned()).collect();
            if values.iter().any(String::is_empty) {
                Err(invalid("a value is empty"))
            } else {
                Ok(values)
            }
        };
        let bound = || number(operand).ok_or_else(|| invalid(">= and <= need a number"));
        let test = match operator {
            None | Some(":") if operand.is_empty() => Test::Present,
            Some(":") => Test::Satisfies(values()?),
            Some("=" | "==") => Test::OneOf(values()?),
            Some("!=") => Test::NoneOf(values()?),
            Some(">=") => Test::AtLeast(bound()?),
            Some("<=") => Test::AtMost(bound()?),
            Some("~") => {
                // The pattern is first compiled alone, so that a stray bracket cannot undo the
                // anchors.
                let compile =
                    |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).build();
                let whole = compile(operand).and_then(|_| compile(&format!("^(?:{operand})$")));
                Test::Matches(whole.map_err(|error| invalid(&error.to_string()))?)
            }
            _ => return Err(invalid("write K, K=V1,V2, K!=V, K>=N, K<=N, K~REGEX or K:V1,V2")),
        };
        Ok(Self { text: text.to_owned(), key: key.to_owned(), test })
    }
}

impl ConstraintError {
    fn new(item: &str, cause: impl Into<String>) -> Self {
        Self { item: item.chars().take(80).collect(), cause: cause.into() }
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NODE: [(&str, &str); 6] = [
        ("rack", "a"),
        ("color", "3"),
        ("ports", "[1-5,9-9]"),
        ("tachyon", "true"),
        ("us-east-1", "false"),
        ("os", "deb:12"),
    ];

    fn passes(expression: &str) -> bool {
        let attribute =
            |key: &str| NODE.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
        Constraints::parse(&[expression]).unwrap().first_unmet(attribute).is_none()
    }

    #[test]
    fn colon_forms_mean_what_they_do_in_spark() {
        for yes in [
            "rack:",
            "rack:b,a",
            "color:2",
            "color:3",
            "color:9,2",
            "ports:4",
            "ports:7,9",
            "rack:a;color:1",
            "",
        ] {
            assert!(passes(yes), "{yes}");
        }
        for no in ["gpu:", "rack:b", "rack:A", "color:4", "color:red", "ports:6", "rack:a;color:4"]
        {
            assert!(!passes(no), "{no}");
        }
    }

    #[test]
    fn our_own_forms() {
        let yes = [
            "rack",
            "tachyon=true;us-east-1=false",
            "color=3.0",
            "color>=3",
            "color<=3.5",
            "rack!=b",
            "gpu!=x",
        ];
        for yes in
            yes.into_iter().chain(["os~deb.*", "os=deb:12", " rack = b , a ;\r\n", "rack~b|a"])
        {
            assert!(passes(yes), "{yes}");
        }
        for no in [
            "gpu",
            "gpu=x",
            "gpu>=0",
            "gpu~.*",
            "color=2",
            "rack>=0",
            "rack!=b,a",
            "os~deb",
            "ports!=2",
        ] {
            assert!(!passes(no), "{no}");
        }
    }

    #[test]
    fn mistakes_are_refused() {
        for bad in [
            "=a",
            "rack=",
            "rack=a,",
            "cores>4",
            "cores>=many",
            "rack~(",
            "rack~a)|(b",
            "rack a",
            "rack!a",
        ] {
            assert!(Constraints::parse(&[bad]).is_err(), "{bad}");
        }
        assert!(Constraints::parse(&["a;".repeat(MAX_CONSTRAINTS + 1)]).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn not_equal_is_the_opposite_of_equal(wanted in "[ab12.]{1,3}", value in proptest::option::of("[ab12.\\[\\]-]{0,5}")) {
            let holds = |operator| format!("k{operator}{wanted}").parse::<Constraint>().unwrap().holds(value.as_deref());
            prop_assert_ne!(holds("="), holds("!="));
        }

        #[test]
        fn any_text_is_an_error_or_shows_as_written(text in "[k:=!<>~é ,(1]{0,8}") {
            if let Ok(constraint) = text.parse::<Constraint>() {
                prop_assert_eq!(constraint.to_string(), text);
            }
        }
    }
}
