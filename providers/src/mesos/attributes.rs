//! The string that a Mesos agent takes as `--attributes`, for an mpictl agent that runs beside it.

use std::str::FromStr;

/// Attributes, parsed as Mesos does it: `NAME:VALUE` items between semicolons or newlines, with no
/// spaces in values.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Attributes(pub Vec<(String, String)>);

impl FromStr for Attributes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let attribute = |item: &str| {
            let (name, value) = item.split_once(':').unwrap_or_default();
            let value: String = value.split_whitespace().collect();
            if name.is_empty() || value.is_empty() {
                return Err(format!("{item:?} is not NAME:VALUE"));
            }
            Ok((name.trim().to_owned(), value))
        };
        let items = text.trim_start_matches('\u{feff}').split([';', '\n']).map(str::trim);
        items.filter(|item| !item.is_empty()).map(attribute).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_split_at_their_first_colon() {
        let read = "\u{feff}rack:r 1; os:deb:12\r\n\r\nlanes:[1-5, 9-9];".parse::<Attributes>();
        let shown = read.unwrap().0.into_iter().map(|(name, value)| format!("{name}={value}"));
        assert_eq!(shown.collect::<Vec<_>>(), ["rack=r1", "os=deb:12", "lanes=[1-5,9-9]"]);
        assert_eq!("".parse(), Ok(Attributes::default()));
        for bad in ["rack", "rack:", ":a", "rack=a"] {
            assert!(bad.parse::<Attributes>().is_err(), "{bad}");
        }
    }
}
