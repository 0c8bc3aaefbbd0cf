//! Finds what a launch lacks on this host, before any rank starts its command.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use crate::{
    Error, Launch,
    interpreter::{Entry, entry, python},
};

/// Prints those of the modules that it finds. It imports none of them, which would take seconds.
const FIND_MODULES: &str = "\
import importlib.util, sys
sys.path.insert(0, sys.argv[1])
print(*[name for name in sys.argv[2:] if importlib.util.find_spec(name)])";

const LISTED_FILES: usize = 8;

pub(crate) struct Preflight<'a> {
    pub(crate) launch: &'a Launch,
    pub(crate) directory: &'a Path,
    pub(crate) shipped: bool,
    pub(crate) hostname: &'a str,
}

impl Preflight<'_> {
    /// The directory, the program, and the script or module that it is to run must all be there.
    pub(crate) fn command(&self, command: &[String]) -> Result<(), Error> {
        if !self.directory.is_dir() {
            let cause = format!("{} has no folder {}", self.hostname, self.directory.display());
            return Err(Error::refused(cause, "ship your code to every host with --source"));
        }
        self.program(&command[0], "give its path, or set where to look with --env PATH=...")?;
        match entry(command) {
            Some(Entry::Script(script)) if !self.directory.join(script).exists() => Err(self.absent(script)),
            Some(Entry::Module(module)) => {
                let package = module.split('.').next().unwrap_or(module);
                self.any_module(command, &[package], &format!("\"-m {module}\""))
            }
            _ => Ok(()),
        }
    }

    /// If the command is Python's, that Python must have one of these modules.
    pub(crate) fn any_module(&self, command: &[String], modules: &[&str], user: &str) -> Result<(), Error> {
        let Some(python) = python(command) else { return Ok(()) };
        let beside_script = match entry(command) {
            Some(Entry::Script(script)) => Path::new(script).parent().and_then(Path::to_str),
            _ => None,
        };
        let arguments = [&["-c", FIND_MODULES, beside_script.unwrap_or_default()], modules].concat();
        let python = self.program(python, "give its path")?;
        let found = self.ask(&python, &arguments)?;
        if !found.status.success() {
            let cause = format!("{} does not run on {}", python.display(), self.hostname);
            return Err(Error::refused(cause, String::from_utf8_lossy(&found.stderr).trim()));
        }
        let found = String::from_utf8_lossy(&found.stdout);
        if found.split_whitespace().any(|name| modules.contains(&name)) {
            return Ok(());
        }
        let (python, host, modules) = (python.display(), self.hostname, modules.join(" or "));
        let cause = format!("{user} needs the module {modules}, which {python} on {host} does not have");
        Err(Error::refused(cause, "install it on every host, or name a Python that has it"))
    }

    pub(crate) fn program(&self, name: &str, hint: &str) -> Result<PathBuf, Error> {
        which::which_in(name, self.launch.variable("PATH"), self.directory).map_err(|_| {
            match (self.directory.join(name).is_file(), name.contains('/')) {
                (true, _) => Error::refused(
                    format!("{name} is a file, but not a program that {} can start", self.hostname),
                    "name its interpreter before it, or make it executable and give it as a path",
                ),
                (false, true) => self.absent(name),
                (false, false) => Error::refused(format!("{} has no program {name}", self.hostname), hint),
            }
        })
    }

    /// Runs a program that answers at once, as the command would be run.
    pub(crate) fn ask(&self, program: &Path, arguments: &[&str]) -> Result<Output, Error> {
        let mut command = Command::new(program);
        command.args(arguments).envs(&self.launch.environment).current_dir(self.directory);
        Ok(command.stdin(Stdio::null()).output()?)
    }

    fn absent(&self, entry: &str) -> Error {
        if !self.shipped || Path::new(entry).is_absolute() {
            let path = self.directory.join(entry);
            let cause = format!("the entry point {} is not on {}", path.display(), self.hostname);
            return Error::refused(cause, "check its name, or ship it to every host with --source");
        }
        let files = fs::read_dir(self.directory).into_iter().flatten().flatten();
        let mut names: Vec<_> = files.map(|file| file.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        if names.len() > LISTED_FILES {
            names.splice(LISTED_FILES.., ["...".into()]);
        }
        let hint = format!("give its path from the top of the source, which holds: {}", names.join(", "));
        Error::refused(format!("the entry point {entry} is not in the source"), hint)
    }
}
