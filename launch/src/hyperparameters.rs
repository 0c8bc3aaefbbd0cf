//! A JSON object of hyperparameters, as `--name value` arguments.

use std::{fmt, fs::File, path::Path};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use crate::Error;

/// The arguments, in the order of the file. A string loses its quotes, and any other value stays as
/// it was written, on one line, so that no number is rounded.
pub fn read_hyperparameters(path: &Path) -> Result<Vec<String>, Error> {
    let refuse = |cause: &dyn fmt::Display| {
        let hint = r#"give a file with one JSON object, such as {"epochs": 3, "optimiser": "sgd"}"#;
        Error::refused(format!("--hyperparameters {}: {cause}", path.display()), hint)
    };
    let file = File::open(path).map_err(|error| refuse(&error))?;
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    let arguments = serde_json::from_reader(std::io::BufReader::new(text));
    arguments.map(|Arguments(all)| all).map_err(|error| refuse(&error))
}

struct Arguments(Vec<String>);

impl<'de> Deserialize<'de> for Arguments {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for Arguments {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: de::MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((name, value)) = map.next_entry::<String, Box<RawValue>>()? {
            let flag = format!("--{}", name.trim_start_matches('-'));
            let fault = match value.get() {
                _ if flag == "--" => "is no name",
                _ if self.0.iter().step_by(2).any(|earlier| *earlier == flag) => "is given twice",
                "null" => "is null; give it a value or leave it out",
                text => {
                    let on_one_line = |_| text.lines().map(str::trim).collect();
                    self.0.extend([flag, serde_json::from_str(text).unwrap_or_else(on_one_line)]);
                    continue;
                }
            };
            return Err(de::Error::custom(format!("{name:?} {fault}")));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_hyperparameters(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn values_arrive_as_they_were_written_and_in_order() {
        let text = r#"{"z": 1e-3, "--seed": 123456789012345678901234, "note": "a \"b\"; $c", "on": true, "sizes": [1,2]}"#;
        let expected = "--z|1e-3|--seed|123456789012345678901234|--note|a \"b\"; $c|--on|true|--sizes|[1,2]";
        assert_eq!(read(text.as_bytes()).unwrap().join("|"), expected);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = "\u{feff}{\r\n \"name\": \"Zoë\",\r\n \"sizes\": [\r\n  1,\r\n  2\r\n ]\r\n}\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(text.as_bytes()).unwrap(), ["--name", "Zoë", "--sizes", "[1,2]"]);
        assert_eq!(read(&utf16).unwrap(), ["--name", "Zoë", "--sizes", "[1,2]"]);
    }

    #[test]
    fn what_is_ambiguous_or_no_object_is_refused_with_its_line() {
        for (text, cause) in [
            ("{\"a\": 1,\n\"a\": 2}", "\"a\" is given twice at line 2"),
            ("{\"a\": null}", "\"a\" is null"),
            ("{\"\": 1}", "is no name"),
            ("[1]", "expected an object"),
            ("{\"a\": 1,}", "trailing comma at line 1"),
        ] {
            let refusal = read(text.as_bytes()).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
