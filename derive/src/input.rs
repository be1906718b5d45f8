//! What a type's definition says, in its `schema` attributes and in rkyv's.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident};
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::parse::Parse;
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Expr, Fields, Ident, LitBool, LitStr, Member, Path,
    Result, Token, Type, WherePredicate, parenthesized, parse_quote,
};

pub struct Definition {
    pub library: Path,
    pub name: Expr,
    pub max_depth: Option<Expr>,
    pub sharing: Sharing,
    /// The type that this one stands in for: `#[rkyv(remote = ...)]`.
    pub remote: Option<Path>,
    /// What rkyv's derive calls the type's resolver.
    pub resolver: Ident,
    /// What rkyv's derive is told to ask of the parameters: `#[rkyv(archive_bounds(...))]`.
    pub archive_bounds: Vec<WherePredicate>,
    /// A struct has one, with no name.
    pub variants: Vec<Variant>,
}

/// Whether one process's check of the type counts for another.
pub enum Sharing {
    Never,
    /// Provided that the archived type has no `Verify`.
    IfDerived,
    /// The author has vouched for the check, with the `unsafe` at this span.
    Vouched(Span),
}

pub struct Variant {
    pub ident: Option<Ident>,
    pub discriminant: Option<Expr>,
    /// It stands for all unlisted variants of a remote enum: `#[rkyv(other)]`.
    pub is_other: bool,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub member: Member,
    pub ty: Type,
    pub wrapper: Option<Type>,
    pub getter: Option<Path>,
    pub omits_bounds: bool,
    /// The ways in which the field lends a niche to an `Option` of its owner.
    pub niches: Vec<Option<Type>>,
    pub by_hand: Option<ByHand>,
}

/// How a field is described if its own type does not say.
pub enum ByHand {
    Name(LitStr),
    With(Box<Type>),
}

impl Definition {
    pub fn parse(input: &DeriveInput) -> Result<Self> {
        let variants = match &input.data {
            Data::Struct(data) => vec![Variant {
                ident: None,
                discriminant: None,
                is_other: false,
                fields: parse_fields(&data.fields)?,
            }],
            Data::Enum(data) => data
                .variants
                .iter()
                .map(parse_variant)
                .collect::<Result<_>>()?,
            Data::Union(_) => {
                return Err(Error::new(
                    input.ident.span(),
                    "a union has no schema; use an enum",
                ));
            }
        };

        // A `Verify`, the check of an archived type that rkyv did not generate, and that of a
        // foreign field are code that this macro cannot see.
        let mut fields = variants.iter().flat_map(|variant| &variant.fields);
        let mut has_unseen_check = fields.any(|field| field.by_hand.is_some());
        let own_name = input.ident.unraw().to_string();
        let mut resolver = format_ident!("{}Resolver", input.ident);
        let mut remote = None;
        let mut archive_bounds = Vec::new();
        for_each_option(&input.attrs, "rkyv", |option| {
            if option.path.is_ident("remote") {
                remote = Some(option.value()?.parse()?);
            } else if option.path.is_ident("resolver") {
                resolver = option.value()?.parse()?;
            } else if option.path.is_ident("archive_bounds") {
                let list;
                parenthesized!(list in option.input);
                archive_bounds.extend(list.parse_terminated(WherePredicate::parse, Token![,])?);
            } else if option.path.is_ident("as") {
                check_archived_as(input, &option.value()?.parse()?)?;
                has_unseen_check = true;
            } else {
                has_unseen_check |= mentions(rest_of(&option)?, "verify");
            }
            Ok(())
        })?;

        let mut definition = Self {
            library: parse_quote!(::plancast),
            name: parse_quote!(#own_name),
            max_depth: None,
            sharing: if has_unseen_check {
                Sharing::Never
            } else {
                Sharing::IfDerived
            },
            remote,
            resolver,
            archive_bounds,
            variants,
        };
        for_each_option(&input.attrs, "schema", |option| definition.set(&option))?;
        Ok(definition)
    }

    fn set(&mut self, option: &ParseNestedMeta<'_>) -> Result<()> {
        if option.path.is_ident("name") {
            self.name = option.value()?.parse()?;
        } else if option.path.is_ident("max_depth") {
            self.max_depth = Some(option.value()?.parse()?);
        } else if option.path.is_ident("crate") {
            self.library = option.value()?.parse()?;
        } else if option.path.is_ident("share_checks") {
            if !option.value()?.parse::<LitBool>()?.value {
                self.sharing = Sharing::Never;
            }
        } else if option.path.is_ident("unsafe") {
            option.parse_nested_meta(|claim| {
                if !claim.path.is_ident("share_checks") {
                    return Err(claim.error("expected `share_checks`"));
                }
                self.sharing = Sharing::Vouched(option.path.span());
                Ok(())
            })?;
        } else {
            return Err(option.error(
                "expected `name`, `max_depth`, `share_checks`, `unsafe(share_checks)` or `crate`",
            ));
        }
        Ok(())
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.variants.iter().flat_map(|variant| &variant.fields)
    }
}

/// rkyv writes an enum's own tags and fields over whatever it is archived `as`. Unlike a struct's
/// offsets, another enum's layout cannot be asked for, so no fingerprint would notice a change in it.
fn check_archived_as(input: &DeriveInput, archived: &Type) -> Result<()> {
    let is_itself = match archived {
        Type::Path(archived) => matches!(
            Vec::from_iter(&archived.path.segments)[..],
            [only] if only.ident == "Self" || only.ident == input.ident
        ),
        _ => false,
    };
    if is_itself || !matches!(input.data, Data::Enum(_)) {
        return Ok(());
    }
    Err(Error::new(
        archived.span(),
        "plancast cannot see the layout of another enum; leave out `as`, or implement `Describe` by hand",
    ))
}

fn parse_variant(variant: &syn::Variant) -> Result<Variant> {
    for_each_option(&variant.attrs, "schema", |option| {
        Err(option.error("a variant takes no `schema` attribute; put it on the enum or on a field"))
    })?;

    let mut is_other = false;
    for_each_option(&variant.attrs, "rkyv", |option| {
        is_other |= option.path.is_ident("other");
        rest_of(&option).map(drop)
    })?;

    Ok(Variant {
        ident: Some(variant.ident.clone()),
        discriminant: variant.discriminant.clone().map(|(_, value)| value),
        is_other,
        fields: parse_fields(&variant.fields)?,
    })
}

fn parse_fields(fields: &Fields) -> Result<Vec<Field>> {
    fields
        .iter()
        .zip(fields.members())
        .map(|(field, member)| parse_field(field, member))
        .collect()
}

fn parse_field(input: &syn::Field, member: Member) -> Result<Field> {
    let mut field = Field {
        member,
        ty: input.ty.clone(),
        wrapper: None,
        getter: None,
        omits_bounds: false,
        niches: Vec::new(),
        by_hand: None,
    };

    for_each_option(&input.attrs, "rkyv", |option| {
        if option.path.is_ident("with") {
            field.wrapper = Some(option.value()?.parse()?);
        } else if option.path.is_ident("getter") {
            field.getter = Some(option.value()?.parse()?);
        } else if option.path.is_ident("niche") {
            let niching = option.value().ok().map(|value| value.parse());
            field.niches.push(niching.transpose()?);
        } else {
            field.omits_bounds |= option.path.is_ident("omit_bounds");
            rest_of(&option)?;
        }
        Ok(())
    })?;

    for_each_option(&input.attrs, "schema", |option| {
        field.by_hand = Some(if option.path.is_ident("foreign") {
            ByHand::Name(option.value()?.parse()?)
        } else if option.path.is_ident("with") {
            ByHand::With(option.value()?.parse()?)
        } else {
            return Err(option.error("expected `foreign` or `with`"));
        });
        Ok(())
    })?;

    // Nothing looks into a foreign type, but its arguments are there to read.
    let is_archived_unseen =
        matches!(field.by_hand, Some(ByHand::Name(_))) && field.wrapper.is_none();
    let mut narrowed = ["usize", "isize", "NonZeroUsize", "NonZeroIsize"].into_iter();
    if is_archived_unseen
        && let Some(name) = narrowed.find(|name| mentions(field.ty.to_token_stream(), name))
    {
        return Err(Error::new(
            field.ty.span(),
            format!("rkyv would keep only 32 bits of this `{name}`; use a type of fixed width"),
        ));
    }
    Ok(field)
}

/// Calls `visit` for each `option` in all `#[owner(option, option = value, option(list))]`.
fn for_each_option(
    attributes: &[Attribute],
    owner: &str,
    mut visit: impl FnMut(ParseNestedMeta<'_>) -> Result<()>,
) -> Result<()> {
    let mut owned = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident(owner));
    owned.try_for_each(|attribute| attribute.parse_nested_meta(&mut visit))
}

/// Consumes the value or list of one of rkyv's options. Its values all parse as types.
fn rest_of(option: &ParseNestedMeta<'_>) -> Result<TokenStream> {
    if option.input.peek(Token![=]) {
        Ok(option.value()?.parse::<Type>()?.into_token_stream())
    } else if option.input.is_empty() || option.input.peek(Token![,]) {
        Ok(TokenStream::new())
    } else {
        Ok(option.input.parse::<TokenTree>()?.into())
    }
}

pub fn mentions(tokens: TokenStream, word: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == word,
        TokenTree::Group(group) => mentions(group.stream(), word),
        _ => false,
    })
}
