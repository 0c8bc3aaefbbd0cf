//! What a command tells Python, or a shell, to run.

#[derive(Debug, PartialEq)]
pub(crate) enum Entry<'a> {
    Script(&'a str),
    Module(&'a str),
    Code(&'a str),
}

/// A Python's command line, in its parts.
#[derive(Debug, PartialEq)]
pub(crate) struct Invocation<'a> {
    /// The interpreter's own.
    pub(crate) options: Vec<&'a str>,
    pub(crate) entry: Entry<'a>,
    pub(crate) arguments: &'a [String],
}

impl<'a> Invocation<'a> {
    pub(crate) fn of(command: &'a [String]) -> Option<Self> {
        python(command)?;
        let (mut words, mut options) = (command[1..].iter(), Vec::new());
        let entry = loop {
            let word = words.next()?.as_str();
            let Some(flags) = word.strip_prefix('-') else { break Entry::Script(word) };
            if flags.is_empty() || flags.starts_with('-') {
                return None;
            }
            // These take a value: the rest of their word, or else the next one.
            let Some(at) = word.find(['c', 'm', 'W', 'X']) else {
                options.push(word);
                continue;
            };
            let value = if at + 1 < word.len() { &word[at + 1..] } else { words.next()? };
            if matches!(&word[at..=at], "W" | "X") {
                options.extend([&word[..=at], value]);
                continue;
            }
            options.extend(Some(&word[..at]).filter(|before| *before != "-"));
            break if &word[at..=at] == "c" { Entry::Code(value) } else { Entry::Module(value) };
        };
        Some(Self { options, entry, arguments: words.as_slice() })
    }
}

fn file_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// The command's program, if that is a Python.
pub(crate) fn python(command: &[String]) -> Option<&str> {
    let version = file_name(command.first()?).strip_prefix("python")?.trim_end_matches('t');
    version.chars().all(|c| c.is_ascii_digit() || c == '.').then(|| command[0].as_str())
}

pub(crate) fn entry(command: &[String]) -> Option<Entry<'_>> {
    if !matches!(file_name(command.first()?), "sh" | "bash") {
        return Some(Invocation::of(command)?.entry);
    }
    // A shell looks on the PATH for a script too, but only one that is meant for that has no suffix.
    let script = command.get(1).filter(|word| !word.starts_with(['-', '+']) && word.contains('.'))?;
    Some(Entry::Script(script))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn the_entry_point_is_found_behind_an_interpreters_options() {
        for (line, expected) in [
            ("python train.py -m x", Some(Entry::Script("train.py"))),
            ("/v/bin/python3.11 -u -W error -Xdev a.py", Some(Entry::Script("a.py"))),
            ("python -um pkg.train", Some(Entry::Module("pkg.train"))),
            ("python -mpkg a.py", Some(Entry::Module("pkg"))),
            ("bash run.sh", Some(Entry::Script("run.sh"))),
            ("python -c pass a.py", Some(Entry::Code("pass"))),
            ("python - a.py", None),
            ("sh -c a.sh", None),
            ("python-config a.py", None),
        ] {
            assert_eq!(entry(&words(line)), expected, "{line}");
        }
    }

    #[test]
    fn options_and_arguments_are_told_apart() {
        let command = words("python -B -uXdev -W error -Om pkg -c x");
        let options = vec!["-B", "-uX", "dev", "-W", "error", "-O"];
        let expected = Invocation { options, entry: Entry::Module("pkg"), arguments: &command[7..] };
        assert_eq!(Invocation::of(&command), Some(expected));
    }
}
