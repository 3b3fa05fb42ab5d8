//! Reading settings as people type them.

use super::error::{Error, Result, Status};

/// The largest fragment that any link carries.
pub const LARGEST_FRAGMENT: usize = (64 << 10) + 128;

mod table;

use table::TABLE;
pub use table::{KEYS, Key, Kind, Setting};

impl Key {
    pub fn setting(self) -> &'static Setting {
        &TABLE[self as usize]
    }

    pub fn variable(self) -> String {
        format!("FERRULE_{}", self.setting().name.to_ascii_uppercase())
    }

    pub fn named(name: &str) -> Result<Self> {
        Self::named_after("", name)
    }

    /// As `named`. `prefix` is what the user typed before the name, such as `btl_ferrule_`, and appears in the error.
    pub fn named_after(prefix: &str, name: &str) -> Result<Self> {
        let wanted = name.trim().to_ascii_lowercase().replace('-', "_");
        KEYS.into_iter().find(|key| key.setting().name == wanted).ok_or_else(|| {
            let hint = match nearest(&wanted, KEYS.map(|key| key.setting().name)) {
                Some(near) => format!("did you mean {prefix}{near}?"),
                None => "`man ferrule-settings` lists them".into(),
            };
            Status::Setting.because(format!("there is no setting {:?}; {hint}", format!("{prefix}{}", name.trim())))
        })
    }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|text| text.to_string_lossy().into())
}

/// Returns a warning for each `FERRULE_` or `FI_FERRULE_` variable whose name is close to a setting's. Others may belong
/// to a script.
pub fn misspelt_variables() -> impl Iterator<Item = String> {
    std::env::vars_os().filter_map(|(name, _)| {
        let (name, variables) = (name.into_string().ok()?, KEYS.map(|key| key.setting().name));
        let prefix = if name.starts_with("FI_") { "FI_" } else { "" };
        let typed = name[prefix.len()..].strip_prefix("FERRULE_")?.to_ascii_lowercase();
        let meant = format!("{prefix}{}", Key::named(nearest(&typed, variables)?).ok()?.variable());
        (meant != name).then(|| format!("{name} is not a setting; did you mean {meant}?"))
    })
}

/// The name that was most likely meant, if any is close.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = names.into_iter().map(|name| (strsim::jaro_winkler(typed, name), name));
    scored.filter(|&(likeness, _)| likeness > 0.84).max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, name)| name)
}

impl Kind {
    pub fn allowed(self) -> String {
        match self {
            Kind::Switch => "on or off".into(),
            Kind::Number { least, most } => format!("a number from {least} to {most}"),
            Kind::Bytes { least, most } => format!("a size from {least} to {most} bytes"),
            Kind::Choice(words) => format!("one of {}", words.join(", ")),
            Kind::Text(allowed) => allowed.into(),
        }
    }

    pub fn parse(self, text: &str) -> Option<Value> {
        let text = text.trim().trim_matches(['"', '\'']).trim();
        match self {
            Kind::Text(_) => Some(Value::Text(text.into())),
            _ => self.parse_as_number(&text.to_ascii_lowercase()).map(Value::Number),
        }
    }

    fn parse_as_number(self, text: &str) -> Option<u64> {
        let switch = match text {
            "1" | "on" | "true" | "t" | "yes" | "y" | "enabled" => Some(1),
            "0" | "off" | "false" | "f" | "no" | "n" | "disabled" => Some(0),
            _ => None,
        };
        let (value, least, most) = match self {
            Kind::Switch | Kind::Text(_) => return switch,
            Kind::Choice(words) => {
                let word = switch.map_or(text, |is_on| ["off", "on"][is_on as usize]);
                return words.iter().position(|&each| each == word).map(|at| at as u64);
            }
            // A number also takes the words of a switch, because people write verbose=true.
            Kind::Number { least, most } => (parse_number(text).or(switch)?, least, most),
            Kind::Bytes { least, most } => (parse_bytes(text)?, least, most),
        };
        (least..=most).contains(&value).then_some(value)
    }
}

pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// The text must be in lower case.
pub fn parse_bytes(text: &str) -> Option<u64> {
    parse_number(text).or_else(|| parse_size(text))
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Number(u64),
    Text(Box<str>),
}

impl std::fmt::Display for Value {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Text(text) => write!(formatter, "{text:?}"),
        }
    }
}

/// The values that somebody chose, each with its name as they spelt it. The others are at their defaults.
#[derive(Clone, Debug)]
pub struct Settings([Option<(Value, Box<str>)>; TABLE.len()]);

impl Default for Settings {
    fn default() -> Self {
        Self([const { None }; TABLE.len()])
    }
}

/// Each of valgrind's tools preloads a library that is named after it.
pub fn is_under_valgrind(tool: &str) -> bool {
    variable("LD_PRELOAD").is_some_and(|libraries| libraries.contains(&format!("vgpreload_{tool}")))
}

fn refusal(key: Key, spelling: &str, text: &str) -> String {
    format!("{spelling} is {:?}, but must be {}", text.trim(), key.setting().kind.allowed())
}

impl Settings {
    /// Parses `name=value` pairs, separated by commas, semicolons, spaces or lines.
    pub fn parse(text: &str) -> Result<Self> {
        let is_separator = |each: char| each == ',' || each.is_whitespace();
        let mut settings = Self::default();
        for mut rest in text.split([';', '\n']).map(|item| item.trim_matches(is_separator)) {
            while !rest.is_empty() {
                let (name, after) = rest
                    .split_once('=')
                    .ok_or_else(|| Status::Setting.because(format!("{rest:?} is not name=value")))?;
                // A value may hold spaces and commas, so it ends at the word before the next "=".
                let next_name = after.find('=').and_then(|at| after[..at].trim_end().rfind(is_separator));
                let (value, others) = after.split_at(next_name.unwrap_or(after.len()));
                settings.set(Key::named(name)?, name.trim(), value.trim_end_matches(is_separator))?;
                rest = others.trim_start_matches(is_separator);
            }
        }
        Ok(settings)
    }

    /// `spelling` is the name as the user gave it, for errors.
    pub fn set(&mut self, key: Key, spelling: &str, text: &str) -> Result<()> {
        let value =
            key.setting().kind.parse(text).ok_or_else(|| Status::Setting.because(refusal(key, spelling, text)))?;
        self.0[key as usize] = Some((value, spelling.into()));
        Ok(())
    }

    /// Makes the error for a text setting that cannot be parsed. `rule` says what is wrong with it, and may be empty.
    pub fn refuse(&self, key: Key, rule: &str) -> Error {
        let spelling = self.spelling(key).unwrap_or(key.setting().name);
        Status::Setting.because(refusal(key, spelling, self.text(key)) + if rule.is_empty() { "" } else { ": " } + rule)
    }

    /// Fills what is still unchosen from `FERRULE_NAME` variables. An empty variable counts as unset.
    pub fn or_variables(mut self, lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        for key in KEYS {
            let variable = key.variable();
            if let Some(text) = lookup(&variable).filter(|text| !self.is_chosen(key) && !text.trim().is_empty()) {
                self.set(key, &variable, &text)?;
            }
        }
        if self.chosen(Key::EagerLimit).zip(self.chosen(Key::MaxSendSize)).is_some_and(|(eager, most)| eager > most) {
            return Err(Status::Setting.because("eager_limit must not be larger than max_send_size"));
        }
        Ok(self)
    }

    /// The name under which the user set this setting, if they did.
    pub fn spelling(&self, key: Key) -> Option<&str> {
        self.0[key as usize].as_ref().map(|(_, spelling)| &**spelling)
    }

    pub fn is_chosen(&self, key: Key) -> bool {
        self.0[key as usize].is_some()
    }

    fn chosen(&self, key: Key) -> Option<u64> {
        if let Some((Value::Number(number), _)) = self.0[key as usize] { Some(number) } else { None }
    }

    pub fn value(&self, key: Key) -> Value {
        if let Kind::Text(_) = key.setting().kind {
            Value::Text(self.text(key).into())
        } else {
            Value::Number(self.get(key))
        }
    }

    pub fn text(&self, key: Key) -> &str {
        if let Some((Value::Text(text), _)) = &self.0[key as usize] { text } else { key.setting().default }
    }

    pub fn choice(&self, key: Key) -> &'static str {
        let Kind::Choice(words) = key.setting().kind else { unreachable!("the setting is not a choice") };
        words[self.size(key)]
    }

    pub fn get(&self, key: Key) -> u64 {
        let setting = key.setting();
        let default = || setting.kind.parse_as_number(setting.default).expect("defaults are allowed values");
        // `eager_limit` must not exceed `max_send_size`, so if the user sets only one, the other's default moves to
        // fit.
        self.chosen(key).unwrap_or_else(|| match key {
            Key::EagerLimit => default().min(self.chosen(Key::MaxSendSize).unwrap_or(u64::MAX)),
            Key::MaxSendSize => default().max(self.chosen(Key::EagerLimit).unwrap_or(0)),
            // valgrind cannot see what another process or an adapter writes, and would call it uninitialised.
            Key::SingleCopy | Key::ZeroCopy if is_under_valgrind("memcheck") => 0,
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

/// The tables of docs/settings.md, in Markdown.
pub fn reference_table() -> String {
    let table = |keys: &[Key]| {
        let rows = keys.iter().map(|key| key.setting()).map(|Setting { name, kind, default, help }| {
            format!("| `{name}` | {default} | {} | {help} |\n", kind.allowed())
        });
        format!("| Name | Default | Allowed | Meaning |\n|---|---|---|---|\n{}", rows.collect::<String>())
    };
    let others: Vec<_> = KEYS.into_iter().filter(|key| !table::COMMON.contains(key)).collect();
    format!("{}\n## Tuning\n\n{}", table(&table::COMMON), table(&others))
}

#[cfg(test)]
mod tests;
