//! Numbers and dates as spreadsheets spell them. A column's spelling is found from all of its values.

use std::borrow::Cow;
use std::sync::LazyLock;

use lakerun_decoders::shape::Shape;
use regex::Regex;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spelling {
    Number(DecimalMark),
    Date(DateOrder),
}

pub const POINT: Spelling = Spelling::Number(DecimalMark::Point);
pub const COMMA: Spelling = Spelling::Number(DecimalMark::Comma);
const ALL: [Spelling; 4] = [POINT, COMMA, Spelling::Date(DateOrder::DayFirst), Spelling::Date(DateOrder::MonthFirst)];

#[expect(clippy::expect_used, reason = "the patterns are constants")]
static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    let time = r"(?:[ T]+([0-9]{1,2}):([0-9]{2})(:[0-9]{2}(?:\.[0-9]+)?)? ?([AaPp][Mm])?)?";
    [
        r"^-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?$",
        r"^-?([0-9]+|[1-9][0-9]{0,2}([.\u{a0}\u{202f}][0-9]{3})+)(,[0-9]+([eE][-+]?[0-9]+)?)?$",
        &format!(r"^([0-9]{{1,4}})([-/.])([0-9]{{1,2}})([-/.])([0-9]{{1,4}}){time}$"),
    ]
    .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
});

/// A year of two digits names no century, so it is not read.
fn iso_date(text: &str, order: DateOrder) -> Option<String> {
    let found = PATTERNS[2].captures(text).filter(|found| found[2] == found[4])?;
    let (year, month, day) = match (&found[1], &found[3], &found[5], order) {
        (year, month, day, _) if year.len() == 4 => (year, month, day),
        (day, month, year, DateOrder::DayFirst) | (month, day, year, DateOrder::MonthFirst) => (year, month, day),
    };
    let date = (year.len() == 4).then(|| format!("{year}-{month:0>2}-{day:0>2}"))?;
    let Some(hour) = found.get(6) else { return Some(date) };
    let hour = match (hour.as_str().parse::<u8>().ok()?, found.get(9)) {
        (hour, None) => hour,
        (hour @ 1..=12, Some(half)) => hour % 12 + if half.as_str().starts_with(['p', 'P']) { 12 } else { 0 },
        _ => return None,
    };
    Some(format!("{date}T{hour:02}:{}{}", &found[7], found.get(8).map_or(":00", |seconds| seconds.as_str())))
}

impl Spelling {
    /// The standard form of a value, or `None` if this spelling has no such value.
    pub fn standard(self, text: &str) -> Option<Cow<'_, str>> {
        let is_numeric = text.starts_with(|first: char| first.is_ascii_digit() || matches!(first, '-' | '.'));
        match self {
            _ if !is_numeric => Some(text.into()),
            POINT if text.contains(',') => PATTERNS[0].is_match(text).then(|| text.replace(',', "").into()),
            COMMA if text.contains([',', '.']) || !text.is_ascii() => PATTERNS[1]
                .is_match(text)
                .then(|| text.replace(['.', '\u{a0}', '\u{202f}'], "").replace(',', ".").into()),
            Self::Number(_) => Some(text.into()),
            Self::Date(_) if text.len() < 8 => None,
            Self::Date(_) if text.get(4..5) == Some("-") && Shape::of_moment(text).is_some() => Some(text.into()),
            Self::Date(order) => iso_date(text, order).map(Cow::from),
        }
    }
}

/// A value that two spellings read differently, or that none reads.
#[derive(Clone)]
pub struct Doubt {
    pub line: u64,
    pub value: String,
}

/// What a column's values are in each spelling.
#[derive(Clone, Default)]
pub struct Readings {
    shapes: [Shape; 4],
    misfits: [u64; 4],
    pub number_doubt: Option<Doubt>,
    pub date_doubt: Option<Doubt>,
    numbers: u64,
    /// The values that are numbers in no spelling, and the first of them that is no code of digits either.
    others: u64,
    first_other: Option<Doubt>,
}

impl Readings {
    /// A number whose only mark is `usual_mark` raises no doubt.
    pub fn observe(&mut self, text: &str, line: u64, usual_mark: char) {
        let plain = Shape::of_text(text);
        let mut forms = ALL.map(|spelling| spelling.standard(text));
        for (at, form) in forms.iter_mut().enumerate() {
            let shape = match form {
                Some(Cow::Borrowed(_)) => plain.clone(),
                Some(Cow::Owned(standard)) => Shape::of_text(standard),
                None => Shape::Text,
            };
            if shape == Shape::Text {
                *form = None;
                self.misfits[at] += 1;
            }
            self.shapes[at].widen(shape);
        }
        let differ = |at: usize| matches!((&forms[at], &forms[at + 1]), (Some(a), Some(b)) if a != b);
        let doubt = || Some(Doubt { line, value: text.into() });
        let is_number =
            |form: &Cow<str>| matches!(form, Cow::Owned(_)) || matches!(plain, Shape::Int { .. } | Shape::Double);
        if forms[..2].iter().flatten().any(is_number) {
            self.numbers += 1;
        } else {
            self.others += 1;
            if self.first_other.is_none() && !text.bytes().all(|byte| byte.is_ascii_digit()) {
                self.first_other = doubt();
            }
        }
        if self.number_doubt.is_none() && differ(0) && !text.contains(usual_mark) {
            self.number_doubt = doubt();
        }
        if self.date_doubt.is_none() && differ(2) {
            self.date_doubt = doubt();
        }
    }

    /// The first value that is no number, if at least half are.
    pub fn stray_value(&self) -> Option<Doubt> {
        self.first_other.clone().filter(|_| self.others <= self.numbers)
    }

    /// Of the spellings that are allowed, those that read the most values.
    pub fn best(&self, is_allowed: impl Fn(Spelling) -> bool) -> Vec<Spelling> {
        let allowed = || ALL.into_iter().zip(self.misfits).filter(|(spelling, _)| is_allowed(*spelling));
        let fewest = allowed().map(|(_, misfits)| misfits).min();
        allowed().filter(|(_, misfits)| Some(*misfits) == fewest).map(|(spelling, _)| spelling).collect()
    }

    pub fn shape(&self, spelling: Spelling) -> Shape {
        ALL.iter()
            .zip(&self.shapes)
            .find(|(each, _)| **each == spelling)
            .map_or(Shape::Text, |(_, shape)| shape.clone())
    }
}
