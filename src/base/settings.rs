//! The one table of settings, behind the MCA parameters, the C API, the environment and docs/settings.md.

use super::error::{Result, Status};

/// The largest fragment that any link carries.
pub const LARGEST_FRAGMENT: usize = (64 << 10) + 128;

#[derive(Clone, Copy)]
pub enum Kind {
    Switch,
    Number { least: u64, most: u64 },
    Bytes { least: u64, most: u64 },
}

pub struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub default: &'static str,
    pub help: &'static str,
}

macro_rules! settings {
    ($($id:ident $name:literal = $default:literal, $kind:expr, $help:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Key { $($id),* }
        pub const KEYS: [Key; TABLE.len()] = [$(Key::$id),*];
        const TABLE: &[Setting] = &[$(Setting { name: $name, kind: $kind, default: $default, help: $help }),*];
    };
}

const FRAGMENT: Kind = Kind::Bytes { least: 256, most: LARGEST_FRAGMENT as u64 };

settings! {
    Verbose "verbose" = "0", Kind::Number { least: 0, most: 100 },
        "1 prints the path to each peer; 2 also prints the counters at the end";
    Threads "threads" = "off", Kind::Switch,
        "Allow calls from several threads at once. MPI_THREAD_MULTIPLE turns it on";
    EagerLimit "eager_limit" = "65664", FRAGMENT,
        "Largest message, with its header, that Open MPI sends without a handshake";
    MaxSendSize "max_send_size" = "65664", FRAGMENT,
        "Largest fragment, with its header";
    PipelineSize "pipeline_size" = "32800", FRAGMENT,
        "Size of the fragments in which Open MPI sends longer messages, up to max_send_size";
    SingleCopy "single_copy" = "on", Kind::Switch,
        "Let put and get copy straight between processes where the kernel allows it";
    SingleCopyMin "single_copy_min" = "1k", Kind::Bytes { least: 1, most: 1 << 40 },
        "Smallest put or get that may use single copy";
    SingleCopySends "single_copy_sends" = "off", Kind::Switch,
        "Have Open MPI fetch messages above eager_limit with get instead of pipelining them";
    LingerMs "linger_ms" = "10000", Kind::Number { least: 0, most: 86_400_000 },
        "How many milliseconds finalize waits for peers that have stopped taking queued data";
}

impl Key {
    pub fn setting(self) -> &'static Setting {
        &TABLE[self as usize]
    }

    pub fn variable(self) -> String {
        format!("FERRULE_{}", self.setting().name.to_ascii_uppercase())
    }

    fn named(name: &str) -> Result<Self> {
        let wanted = name.trim().to_ascii_lowercase().replace('-', "_");
        KEYS.into_iter().find(|key| key.setting().name == wanted).ok_or_else(|| {
            let known = KEYS.map(|key| key.setting().name).join(", ");
            Status::Setting.because(format!("there is no setting {:?}; the settings are {known}", name.trim()))
        })
    }
}

impl Kind {
    pub fn allowed(self) -> String {
        match self {
            Kind::Switch => "on or off".into(),
            Kind::Number { least, most } => format!("a number from {least} to {most}"),
            Kind::Bytes { least, most } => format!("a size from {least} to {most} bytes"),
        }
    }

    fn parse(self, text: &str) -> Option<u64> {
        let text = text.trim().trim_matches(['"', '\'']).trim().to_ascii_lowercase();
        let switch = match text.as_str() {
            "1" | "on" | "true" | "t" | "yes" | "y" | "enabled" => Some(1),
            "0" | "off" | "false" | "f" | "no" | "n" | "disabled" => Some(0),
            _ => None,
        };
        let (value, least, most) = match self {
            Kind::Switch => return switch,
            // People write verbose=true.
            Kind::Number { least, most } => (parse_number(&text).or(switch)?, least, most),
            Kind::Bytes { least, most } => (parse_number(&text).or_else(|| parse_size(&text))?, least, most),
        };
        (least..=most).contains(&value).then_some(value)
    }
}

fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn parse_size(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|each: char| !each.is_ascii_digit())?);
    let shift = match unit.trim_start() {
        "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// The values that somebody chose; the others are at their defaults.
#[derive(Clone, Debug, Default)]
pub struct Settings([Option<u64>; TABLE.len()]);

impl Settings {
    /// Parses `name=value` pairs, separated by commas, semicolons, spaces or lines.
    pub fn parse(text: &str) -> Result<Self> {
        let mut settings = Self::default();
        for mut rest in text.split([',', ';', '\n']).map(str::trim).filter(|item| !item.is_empty()) {
            while !rest.is_empty() {
                let (name, after) = rest
                    .split_once('=')
                    .ok_or_else(|| Status::Setting.because(format!("{rest:?} is not name=value")))?;
                // A value may hold a space ("64 k"), so it ends at the word before the next "=".
                let next_name = after.find('=').and_then(|at| after[..at].trim_end().rfind(char::is_whitespace));
                let (value, others) = after.split_at(next_name.unwrap_or(after.len()));
                settings.set(Key::named(name)?, name.trim(), value)?;
                rest = others;
            }
        }
        Ok(settings)
    }

    /// `spelling` is the name as the user gave it, for the error.
    pub fn set(&mut self, key: Key, spelling: &str, text: &str) -> Result<()> {
        let kind = key.setting().kind;
        let refuse =
            || Status::Setting.because(format!("{spelling} is {:?}, but must be {}", text.trim(), kind.allowed()));
        self.0[key as usize] = Some(kind.parse(text).ok_or_else(refuse)?);
        Ok(())
    }

    /// Fills what is still unchosen from `FERRULE_NAME` variables. An empty variable counts as unset.
    pub fn or_variables(mut self, lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        for key in KEYS {
            let variable = key.variable();
            if let Some(text) = lookup(&variable).filter(|text| self.chosen(key).is_none() && !text.trim().is_empty()) {
                self.set(key, &variable, &text)?;
            }
        }
        if self.chosen(Key::EagerLimit).zip(self.chosen(Key::MaxSendSize)).is_some_and(|(eager, most)| eager > most) {
            return Err(Status::Setting.because("eager_limit must not be larger than max_send_size"));
        }
        Ok(self)
    }

    pub fn chosen(&self, key: Key) -> Option<u64> {
        self.0[key as usize]
    }

    pub fn get(&self, key: Key) -> u64 {
        let setting = key.setting();
        let default = || setting.kind.parse(setting.default).expect("defaults are allowed values");
        // Whichever of the two fragment sizes was left alone gives way to the other.
        self.chosen(key).unwrap_or_else(|| match key {
            Key::EagerLimit => default().min(self.chosen(Key::MaxSendSize).unwrap_or(u64::MAX)),
            Key::MaxSendSize => default().max(self.chosen(Key::EagerLimit).unwrap_or(0)),
            _ => default(),
        })
    }

    pub fn is_on(&self, key: Key) -> bool {
        self.get(key) != 0
    }

    pub fn size(&self, key: Key) -> usize {
        self.get(key) as usize
    }
}

#[cfg(test)]
mod tests;
