//! Memory limits, durations and resources, as people write them for Dask.

use std::time::Duration;

use bytesize::ByteSize;

use crate::{Error, available_memory_bytes, builder::memory_share_bytes};

/// Reads a memory limit for a worker with this many slots: a size such as `4GiB` or `1e9`, a
/// fraction of the memory such as `0.5`, `auto` for the slots' share of it, or `0` for no limit.
pub fn parse_memory_limit(text: &str, slots: u32) -> Result<Option<u64>, Error> {
    let bytes = match (text.trim(), text.trim().parse::<f64>()) {
        ("auto", _) => Some(memory_share_bytes(slots)),
        ("None" | "none", _) => Some(0),
        (_, Ok(share @ 0.0..=1.0)) => Some((share * available_memory_bytes() as f64) as u64),
        (_, Ok(bytes)) => (bytes > 0.0 && bytes.is_finite()).then_some(bytes as u64),
        (size, Err(_)) => size.parse().ok().map(|size: ByteSize| size.as_u64()),
    };
    let wrong = || {
        format!("{text:?} is not a memory limit; give a size such as 4GiB, a fraction, auto, or 0 for none")
    };
    Ok(Some(bytes.ok_or_else(|| Error::Setting(wrong()))?).filter(|bytes| *bytes > 0))
}

/// Seconds, or a number with a unit.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed.ok_or_else(|| "give seconds, or a time such as 90s or 5m".into())
}

/// `GPU=2 licence=1`, with spaces or commas between.
pub(crate) fn parse_resources(text: &str) -> Result<Vec<(String, f64)>, Error> {
    let pair = |word: &str| {
        let (name, amount) = word.split_once('=').filter(|(name, _)| !name.is_empty())?;
        Some((name.to_owned(), amount.parse().ok()?))
    };
    let wrong =
        |word| Error::Setting(format!("{word:?} is not a resource; write them as \"GPU=2 licence=1\""));
    let words = text.split([' ', ',']).filter(|word| !word.is_empty());
    words.map(|word| pair(word).ok_or_else(|| wrong(word))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_limits_read_as_they_do_in_dask() {
        let limit = |text| parse_memory_limit(text, u32::MAX).unwrap();
        assert_eq!(limit("4GiB"), Some(4 << 30));
        assert_eq!(limit("1.5 GB"), Some(1_500_000_000));
        assert_eq!(limit("400mb"), Some(400_000_000));
        assert_eq!(limit("1e9"), Some(1_000_000_000));
        assert_eq!(limit("0"), None);
        assert_eq!(limit("0.5"), Some(available_memory_bytes() / 2));
        assert!(limit("auto").is_some_and(|bytes| bytes > available_memory_bytes() / 2));
        for wrong in ["", "lots", "-1", "inf", "nan"] {
            assert!(parse_memory_limit(wrong, 1).is_err(), "{wrong}");
        }
    }

    #[test]
    fn resources_are_split_at_spaces_and_commas() {
        let expected = [("GPU".to_owned(), 2.0), ("MEM".to_owned(), 1e9), ("licence".to_owned(), 0.5)];
        assert_eq!(parse_resources("GPU=2, MEM=1e9 licence=0.5").unwrap(), expected);
        assert!(parse_resources("GPU").unwrap_err().to_string().contains("\"GPU\" is not a resource"));
    }

    #[test]
    fn a_bare_number_is_seconds() {
        assert_eq!(parse_duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("2m"), Ok(Duration::from_secs(120)));
        assert!(parse_duration("-1").is_err());
    }
}
