"""Users, groups and passwords in an LDAP directory or Active Directory."""
