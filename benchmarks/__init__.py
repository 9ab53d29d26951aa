"""These benchmarks measure Phalanx beside its peers. Run them from the checkout; they are not part of the installed
package.
"""
