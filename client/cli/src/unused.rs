//! Warnings about flags that are accepted and have no effect. None changes the exit status.
//!
//! This file has the cases that the command line alone shows. Those that depend on an input are warned of where it
//! is read, and those that depend on a table by the server.

use clap::ArgMatches;
use clap::parser::ValueSource;

use crate::print::printable;

const SERVICE: &[&str] = &["config", "data-dir", "warehouse", "ledger", "memory", "spill-dir"];
const CREDENTIALS: &[&str] = &["token-file", "ca-file", "cert-file", "key-file"];

pub(crate) fn no_effect(flag: &str, why: &str) {
    eprintln!("warning: {} has no effect: {why}", printable(flag));
}

/// Of the pairs that share a key, only the last counts.
pub(crate) fn warn_of_repeated_keys<'a>(flag: &str, keys: impl Iterator<Item = &'a str>) {
    let mut seen = std::collections::HashSet::new();
    for key in keys.filter(|key| !seen.insert(*key)) {
        no_effect(&format!("an earlier {flag} {key}"), "it is given again");
    }
}

struct CommandLine<'a> {
    /// Such as `table compact`.
    command: String,
    /// Of that command, with the global flags.
    matches: &'a ArgMatches,
}

impl<'a> CommandLine<'a> {
    fn new(mut matches: &'a ArgMatches) -> Self {
        let mut words = Vec::new();
        while let Some((word, inner)) = matches.subcommand() {
            words.push(word);
            matches = inner;
        }
        Self { command: words.join(" "), matches }
    }

    /// The environment does not count, because it is set for many commands at once.
    fn has(&self, flag: &str) -> bool {
        let id = flag.replace('-', "_");
        self.matches.ids().any(|known| *known == id) && self.matches.value_source(&id) == Some(ValueSource::CommandLine)
    }

    fn warn(&self, flags: &[&str], why: &str) {
        for flag in flags.iter().filter(|flag| self.has(flag)) {
            no_effect(&format!("--{flag}"), why);
        }
    }

    fn warn_with(&self, flags: &[&str], other: &str) {
        if self.has(other) {
            self.warn(flags, &format!("--{other} is given"));
        }
    }

    fn warn_without(&self, flags: &[&str], other: &str) {
        if !self.has(other) {
            self.warn(flags, &format!("it needs --{other}"));
        }
    }

    fn warn_of_global_flags(&self, has_server: bool) {
        match self.command.as_str() {
            "completions" => self.warn(&[SERVICE, CREDENTIALS, &["server", "json"]].concat(), "it prints a script"),
            "serve" => self.warn(&[CREDENTIALS, &["server", "json"]].concat(), "it is for client commands"),
            "check" => self.warn(&[CREDENTIALS, &["server"]].concat(), "check reads the local configuration"),
            "mirror" => self.warn(&[CREDENTIALS, &["server"]].concat(), "mirror runs the service in its own process"),
            _ if has_server => self.warn(SERVICE, "the command calls a server, which has its own settings"),
            _ => self.warn(CREDENTIALS, "it needs --server"),
        }
    }

    fn warn_of_own_flags(&self) {
        match self.command.as_str() {
            "write" => self.warn_with(&["jobs"], "run"),
            "read" if !["timestamp", "filter", "columns"].iter().any(|flag| self.has(flag)) => {
                self.warn(&["time-zone"], "it needs --timestamp, --filter or --columns");
            }
            "table describe" | "table restore" => self.warn_without(&["time-zone"], "timestamp"),
            "table compact" => self.warn_without(&["time-zone"], "filter"),
            "table delete" => self.warn_with(&["idempotency-key"], "dry-run"),
            "table expire" | "table remove-orphans" => self.warn_with(&["confirm"], "dry-run"),
            _ => {}
        }
        for flag in ["property", "table-property", "var"].into_iter().filter(|flag| self.has(flag)) {
            let pairs = self.matches.try_get_many::<(String, String)>(&flag.replace('-', "_")).ok().flatten();
            warn_of_repeated_keys(&format!("--{flag}"), pairs.into_iter().flatten().map(|(key, _)| key.as_str()));
        }
    }
}

/// `has_server` says whether a server's address is set, by a flag or by the environment.
pub fn warn_of_unused_flags(matches: &ArgMatches, has_server: bool) {
    let line = CommandLine::new(matches);
    line.warn_of_global_flags(has_server);
    line.warn_of_own_flags();
}
