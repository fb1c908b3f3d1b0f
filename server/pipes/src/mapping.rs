//! Which source tables go to which lake tables: `src.emp,ns.emp KeyColumns(id); src.%,ns.%`.

use std::sync::Arc;

use lakerun_base::error::quoted;
use lakerun_base::{Result, error, fail, join_name};
use lakerun_expressions::limits::MAX_NESTING;

/// Where a mapped column's values come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Origin {
    Column(String),
    Metadata(String),
    Text(String),
    Number(i64),
}

/// Two or three parts. The last may hold one `%`.
#[derive(Debug, Default)]
struct Pattern(Vec<String>);

#[derive(Debug, Default)]
pub(crate) struct Rule {
    source: Pattern,
    target: Vec<String>,
    pub columns: Vec<(String, Origin)>,
    pub keys: Vec<String>,
    pub partition_by: Vec<String>,
}

pub struct Mapping {
    rules: Vec<Arc<Rule>>,
    excluded: Vec<Pattern>,
}

/// Splits at each `separator` outside brackets and quotes.
fn split(text: &str, separator: fn(char) -> bool) -> Vec<&str> {
    let mut depth = 0;
    let mut quote = None;
    let is_separator = |letter| {
        match (quote, letter) {
            (Some(open), _) => quote = quote.filter(|_| open != letter),
            (None, '\'' | '`') => quote = Some(letter),
            (None, '(') => depth += 1,
            (None, ')') => depth -= 1,
            (None, _) => return depth == 0 && separator(letter),
        }
        false
    };
    text.split(is_separator).map(str::trim).collect()
}

fn check_nesting(text: &str) -> Result<()> {
    let mut depth = 0_usize;
    for letter in text.chars() {
        match letter {
            '(' if depth == MAX_NESTING => fail!(LimitExceeded, "mapping nests over {MAX_NESTING} deep"),
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

/// For the fuzz target: the target table of a source under a mapping.
#[doc(hidden)]
pub fn target_under(mapping: &str, excluded: &str, source: &str) -> Result<Option<String>> {
    Ok(Mapping::parse(mapping, excluded)?.route(source).map(|route| route.target))
}

fn unquoted(text: &str, quote: &str) -> Option<String> {
    Some(text.strip_prefix(quote)?.strip_suffix(quote)?.replace(&quote.repeat(2), quote))
}

fn name(text: &str) -> Option<String> {
    let is_bare = !text.contains(|letter: char| letter.is_whitespace() || "`'(),=@".contains(letter));
    unquoted(text, "`").or(is_bare.then(|| text.into())).filter(|name| !name.is_empty())
}

fn table(text: &str, most_parts: usize) -> Result<Vec<String>> {
    let parts: Option<Vec<_>> = split(text, |letter| letter == '.').into_iter().map(name).collect();
    match parts.as_deref() {
        Some([before @ .., last]) if (1..most_parts).contains(&before.len()) => {
            if before.iter().any(|part| part.contains('%')) || last.matches('%').count() > 1 {
                fail!(InvalidRequest, "{} may have one %, in the table's own name only", quoted(text));
            }
            Ok([before, std::slice::from_ref(last)].concat())
        }
        _ => fail!(InvalidRequest, "{} is not a name of two or three parts, such as src.emp", quoted(text)),
    }
}

fn arguments<'a>(text: &'a str, function: &str) -> Option<Vec<&'a str>> {
    let (own, rest) = text.split_once('(')?;
    own.eq_ignore_ascii_case(function).then_some(split(rest.strip_suffix(')')?, |letter| letter == ','))
}

fn column(text: &str) -> Option<(String, Origin)> {
    let [target, source] = split(text, |letter| letter == '=')[..] else { return None };
    let is_number = source.trim_start_matches('-').starts_with(|first: char| first.is_ascii_digit());
    let origin = match (arguments(source, "@METADATA").as_deref(), unquoted(source, "'")) {
        (Some([field]), _) => Origin::Metadata(name(field)?),
        (_, Some(text)) => Origin::Text(text),
        _ if is_number => source.parse().map_or(Origin::Text(source.into()), Origin::Number),
        _ => Origin::Column(name(source)?),
    };
    Some((name(target)?, origin))
}

impl Pattern {
    /// A name of two parts also stands for the last two of three. Case is ignored.
    fn matches(&self, source: &[&str]) -> bool {
        let fits = |(pattern, part): (&String, &&str)| {
            let pattern = pattern.to_lowercase();
            let part = part.to_lowercase();
            let between = |(head, tail)| part.strip_prefix(head).is_some_and(|rest: &str| rest.ends_with(tail));
            pattern.split_once('%').map_or(pattern == part, between)
        };
        self.0.len() <= source.len() && self.0.iter().rev().zip(source.iter().rev()).all(fits)
    }

    fn is_wild(&self) -> bool {
        self.0.iter().any(|part| part.contains('%'))
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self> {
        let [source, rest] = split(text, |letter| letter == ',')[..] else {
            fail!(InvalidRequest, "{} is not of the form source,target", quoted(text));
        };
        let mut words = split(rest, char::is_whitespace).into_iter().filter(|word| !word.is_empty());
        let source = Pattern(table(source, 3)?);
        let target = table(words.next().unwrap_or_default(), usize::MAX)?;
        let mut rule = Self { source, target, columns: vec![], keys: vec![], partition_by: vec![] };
        for clause in words {
            let mut read = || {
                if let Some(columns) = arguments(clause, "ColumnMap") {
                    rule.columns = columns.into_iter().map(column).collect::<Option<_>>()?;
                } else if let Some(keys) = arguments(clause, "KeyColumns") {
                    rule.keys = keys.into_iter().map(name).collect::<Option<_>>()?;
                } else {
                    rule.partition_by = arguments(clause, "PartitionBy")?.into_iter().map(Into::into).collect();
                }
                Some(())
            };
            let forms = "ColumnMap(target=source, ...), KeyColumns(...) and PartitionBy(...)";
            read().ok_or_else(|| error!(InvalidRequest, "{} is none of {forms}", quoted(clause)))?;
        }
        Ok(rule)
    }

    /// `%` stands for the whole of the source table's own name.
    fn target_of(&self, table: &str) -> String {
        let parts: Vec<_> = self.target.iter().map(|part| part.replace('%', table)).collect();
        join_name(parts.iter().map(String::as_str))
    }

    /// The name that a source's column has in the target.
    pub fn renamed<'a>(&'a self, source: &'a str) -> &'a str {
        let takes = |origin: &Origin| matches!(origin, Origin::Column(own) if own.eq_ignore_ascii_case(source));
        self.columns.iter().find(|(_, origin)| takes(origin)).map_or(source, |(target, _)| target)
    }
}

/// What a source that copies whole tables needs of a route.
#[derive(Clone)]
pub struct Destination {
    pub table: String,
    pub partition_by: Vec<String>,
}

/// Where a source table's events go.
pub(crate) struct Route<'a> {
    pub rule: &'a Arc<Rule>,
    pub target: String,
    /// Other source tables may go there too.
    pub is_shared: bool,
}

impl Mapping {
    pub fn parse(mapping: &str, excluded: &str) -> Result<Self> {
        check_nesting(mapping)?;
        let entries = |text| split(text, |letter| letter == ';').into_iter().filter(|entry| !entry.is_empty());
        let rules = entries(mapping).map(|entry| Rule::parse(entry).map(Arc::new)).collect::<Result<Vec<_>>>();
        let mut rules = rules.map_err(|error| error.about("mapping"))?;
        if rules.is_empty() {
            fail!(InvalidRequest, "mapping is required, such as src.%,ns.%");
        }
        rules.sort_by_key(|rule| rule.source.is_wild());
        let excluded: Result<_> = entries(excluded).map(|entry| table(entry, 3).map(Pattern)).collect();
        Ok(Self { rules, excluded: excluded.map_err(|error| error.about("excluded_tables"))? })
    }

    pub fn maps_columns(&self) -> bool {
        self.rules.iter().any(|rule| !rule.columns.is_empty())
    }

    pub fn destination_of(&self, source: &str) -> Option<Destination> {
        self.route(source)
            .map(|route| Destination { partition_by: route.rule.partition_by.clone(), table: route.target })
    }

    pub fn names_keys(&self) -> bool {
        self.rules.iter().any(|rule| !rule.keys.is_empty())
    }

    /// An exact entry comes before one with `%`, and otherwise the first that matches counts.
    pub(crate) fn route(&self, source: &str) -> Option<Route<'_>> {
        let owned: Vec<_> = match source.contains('`') {
            true => split(source, |letter| letter == '.')
                .into_iter()
                .map(|it| unquoted(it, "`").unwrap_or(it.into()))
                .collect(),
            false => source.split('.').map(String::from).collect(),
        };
        let parts: Vec<_> = owned.iter().map(String::as_str).collect();
        let table = parts.last()?;
        let is_excluded = self.excluded.iter().any(|pattern| pattern.matches(&parts));
        let rule = self.rules.iter().find(|rule| rule.source.matches(&parts)).filter(|_| !is_excluded)?;
        let target = rule.target_of(table);
        let gathers = rule.source.is_wild() && !rule.target.iter().any(|part| part.contains('%'));
        let rivals = |other: &Arc<Rule>| !other.source.matches(&parts) && other.target_of(table) == target;
        Some(Route { is_shared: gathers || self.rules.iter().any(rivals), rule, target })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_entries_win_and_excluded_tables_go_nowhere() {
        let mapping = Mapping::parse("src.%,ns.raw_%; SRC.emp, hr.people; a.b.s_%,ns.all", "src.tmp%; src.x").unwrap();
        let target = |source| mapping.route(source).map(|route| (route.target, route.is_shared));
        assert_eq!(target("db.src.emp"), Some(("hr.people".into(), false)));
        assert_eq!(target("src.`Dept.2`"), Some(("ns.`raw_Dept.2`".into(), false)));
        assert_eq!(target("a.b.s_1"), Some(("ns.all".into(), true)));
        assert_eq!(["src.tmp1", "src.x", "b.s_1", "other.emp", "emp"].map(target), [const { None }; 5]);
    }

    #[test]
    fn clauses_keep_their_quoted_text() {
        let text = "s.t,n.t ColumnMap(a=`x y`, b=@METADATA(lsn), c='it''s; (,=', d=-7) keycolumns(a) PartitionBy(bucket(4, a))";
        let rule = Mapping::parse(text, "").unwrap().rules.remove(0);
        let origins: Vec<_> = rule.columns.iter().map(|(_, origin)| origin.clone()).collect();
        use Origin::{Column, Metadata, Number, Text};
        assert_eq!(origins, [Column("x y".into()), Metadata("lsn".into()), Text("it's; (,=".into()), Number(-7)]);
        assert_eq!([&rule.keys, &rule.partition_by], [&["a"], &["bucket(4, a)"]]);
    }

    #[test]
    fn mistakes_are_refused() {
        for text in
            ["", "a.b", "a,b.c", "%.t,n.t", "a.b.c.d,n.t", "a.%%,n.t", "a.b,n.t Keys(a)", "a.b,n.t ColumnMap(a)"]
        {
            assert!(Mapping::parse(text, "").is_err(), "{text}");
        }
    }
}
